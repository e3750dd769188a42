import os
import subprocess
import sys
import textwrap


def start(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, cwd=os.path.dirname(__file__)
    )


def output_of(process):
    """What it printed, once it has exited cleanly."""
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.strip()


def run(code, **environment):
    return output_of(start(code, **environment))
