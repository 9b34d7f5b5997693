"""The table of fused kernels."""

from functools import cache
from importlib import import_module
from typing import NamedTuple, cast

from torch import Tensor

from ..kernels.interface import FusedKernel
from ..solvers.settings import BACKEND_NAMES


class KernelEntry(NamedTuple):
    """A module that implements :class:`FusedKernel`. It is imported on first use.

    An asynchronous kernel keeps the contract that ``FusedKernel`` states for CUDA. It therefore
    gets uninitialized outputs, reads the blur from tensors, scales the features itself, and can run
    without its status being read. Any other kernel is a CPU kernel.
    """

    module: str
    is_asynchronous: bool = False
    backends: tuple[str, ...] = ("auto", "fused")  # the values of `backend` that select it


# The keys are the problem and the device type.
FUSED_KERNELS = {
    ("entropic", "cuda"): KernelEntry(
        "torch_lot.kernels.cuda.entropic", is_asynchronous=True, backends=("fused",)
    ),
    ("entropic", "cpu"): KernelEntry("torch_lot.solvers.entropic.cpu.direct"),
    ("unbalanced", "cpu"): KernelEntry("torch_lot.solvers.unbalanced.cpu.direct"),
    ("exact", "cpu"): KernelEntry("torch_lot.solvers.exact.direct", backends=BACKEND_NAMES),
    ("distance", "cpu"): KernelEntry("torch_lot.solvers.exact.direct", backends=BACKEND_NAMES),
    ("sliced", "cpu"): KernelEntry("torch_lot.solvers.sliced.direct", backends=BACKEND_NAMES),
}


def find_entry(problem: str, points: Tensor, backend: str) -> KernelEntry | None:
    """Find the entry for the device of ``points``, without importing its module."""
    entry = FUSED_KERNELS.get((problem, "cpu" if points.is_cpu else points.device.type))
    return entry if entry is not None and backend in entry.backends else None


def has_asynchronous_kernel(problem: str, points: Tensor, backend: str) -> bool:
    """Test whether :func:`find_entry` finds an asynchronous kernel."""
    entry = find_entry(problem, points, backend)
    return entry is not None and entry.is_asynchronous


@cache
def _import_kernel(module: str) -> FusedKernel | None:
    try:
        return cast(FusedKernel, import_module(module))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        return None


def load_kernel(entry: KernelEntry, backend: str) -> FusedKernel | None:
    """Import an entry's kernel. Return None if it needs Triton, and Triton is not installed.

    Raises:
        RuntimeError: In that case, if ``backend`` is ``"fused"``.
    """
    kernel = _import_kernel(entry.module)
    if kernel is None and backend == "fused":
        raise RuntimeError(
            'backend="fused" on CUDA needs Triton, which is not installed. Install the triton '
            'package, or use backend="auto", which then uses the torch solver.'
        )
    return kernel
