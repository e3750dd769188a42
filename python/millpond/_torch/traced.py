"""Direct calls as Dynamo sees them: one node, which AOTAutograd then traces."""

from typing import Any

import torch

from . import direct


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def pool_tensor(*args: Any) -> Any:
    return direct.pool_tensor(*args)
