import os
import tempfile

import pytest
import torch
from targets import TARGETS

_cache = tempfile.TemporaryDirectory()
os.environ["MILLPOND_CACHE_DIR"] = _cache.name


@pytest.fixture(params=TARGETS)
def target(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return TARGETS[request.param]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
