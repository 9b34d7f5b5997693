from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from torch_lot.solvers import loop


@pytest.fixture
def device():
    """The CUDA device, or else the CPU with the interpreter and the tile sizes of a GPU.

    The torch solver may not run, so every result comes from the kernels.
    """
    pytest.importorskip("triton")
    from experiments.emulation.interpreter import interpret_cpu_solves

    is_real = torch.cuda.is_available()
    with (
        patch.object(loop, "pairs", side_effect=AssertionError("the torch solver ran")),
        nullcontext() if is_real else interpret_cpu_solves(enlarges_tiles=False),
    ):
        yield "cuda" if is_real else "cpu"
