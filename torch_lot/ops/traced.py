"""The solve for ``torch.compile``. Importing this loads the compiler, so only a trace does."""

from typing import Any

import torch
from torch import Tensor

from . import autograd


@torch.compiler.allow_in_graph
def solve(*flat: Any) -> tuple[Tensor, ...]:
    """Hide the solve from Dynamo, which cannot trace a custom ``jvp``. AOTAutograd can."""
    return autograd.solve(*flat)
