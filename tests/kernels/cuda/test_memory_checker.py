"""The check that runs on every interpreted launch catches planted faults."""

import pytest
import torch

from experiments.emulation.memory import MemoryAccessError

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def copy_with_fault(source, destination, fault, TILING: tl.constexpr):
    indices = tl.program_id(0) * TILING.size + tl.arange(0, TILING.size)
    values = tl.load(source + indices + tl.where(fault == 1, 1, 0))
    tl.store(destination + indices % tl.where(fault == 2, TILING.size, 1000), values)
    if fault == 3:
        tl.load(destination + (indices ^ 1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [(1, "outside its arguments"), (2, "Two programs"), (3, "reads global memory that it writes")],
)
def test_a_planted_fault_is_caught(interpreted_launches, fault, message):
    from torch_lot.kernels.cuda import launch
    from torch_lot.kernels.cuda.arguments import get_tiling
    from torch_lot.kernels.cuda.tiling import Launch

    planned = Launch(copy_with_fault, (2, 1, 1), get_tiling(size=4), 1)
    tensors = {
        "source": torch.arange(8.0),
        "destination": torch.zeros(8),
        "point_count": 8,
        "dim": 1,
    }
    launch.launch_kernel(planned, tensors | {"fault": 0}, None)
    assert torch.equal(tensors["destination"], tensors["source"])
    with pytest.raises(MemoryAccessError, match=message):
        launch.launch_kernel(planned, tensors | {"fault": fault}, None)
