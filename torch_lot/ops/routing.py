"""Choose between an asynchronous kernel, a CPU kernel and the torch solver."""

from typing import NamedTuple, NoReturn

from ..kernels.interface import Batch, FusedKernel, Inputs, KernelSettings
from ..measures.modes import is_capturing_graph
from ..solvers.method import Method
from .arguments import OPTION_NAMES, SolveArguments
from .registry import KernelEntry, find_entry, load_kernel

BACKEND_INDEX = OPTION_NAMES.index("backend")


class Route(NamedTuple):
    """How to run a solve and its backward pass.

    An asynchronous route has a kernel that supports the batch, and a solver whose blur is a
    placeholder. Any other route has the blur as a number, and asks its kernel in each pass.
    """

    kernel: FusedKernel | None
    is_asynchronous: bool
    solver: Method
    settings: KernelSettings


def _make_kernel_settings(
    arguments: SolveArguments, scale_features: bool, blur: float | None
) -> KernelSettings:
    backend, _, tol, max_iter, on_empty = arguments.options
    return KernelSettings(
        arguments.dtype,
        tol,
        max_iter,
        on_empty,
        arguments.parameter,
        scale_features,
        blur or 0.0,
        arguments.problem,
        backend,
        arguments.propagate_nan,
    )


def _find_kernel(
    arguments: SolveArguments, batch: Batch
) -> tuple[KernelEntry | None, FusedKernel | None]:
    backend = arguments.options[BACKEND_INDEX]
    entry = find_entry(arguments.problem, arguments.points, backend)
    if entry is None or batch.paired or batch.targets.rows() == 0:
        return entry, None
    return entry, load_kernel(entry, backend)


def uses_asynchronous_kernel(
    arguments: SolveArguments, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """Predict ``select_route(...).is_asynchronous`` from shapes, which may be symbolic."""
    batch = arguments.get_batch()
    entry, kernel = _find_kernel(arguments, batch)
    if entry is None or kernel is None or not entry.is_asynchronous:
        return False
    settings = _make_kernel_settings(arguments, False, None)
    return bool(kernel.supports_batch(batch, settings, needs_input_grad))


def select_route(
    arguments: SolveArguments,
    batch: Batch,
    needs_input_grad: Inputs[bool] | None = None,
    scale_features: bool = False,
) -> Route:
    """Select the route for the forward pass, or else for the gradients in ``needs_input_grad``."""
    entry, kernel = _find_kernel(arguments, batch)
    if entry is not None and entry.is_asynchronous:
        settings = _make_kernel_settings(arguments, scale_features, None)
        if kernel is not None and kernel.supports_batch(batch, settings, needs_input_grad):
            return Route(kernel, True, arguments.get_solver(needs_blur=False), settings)
        if is_capturing_graph():
            _raise_capture_error(arguments, batch)
        kernel = None
    elif not arguments.points.is_cpu and is_capturing_graph():
        _raise_capture_error(arguments, batch)
    solver = arguments.get_solver()
    settings = _make_kernel_settings(arguments, scale_features, solver.settings.blur)
    return Route(kernel, False, solver, settings)


def _raise_capture_error(arguments: SolveArguments, batch: Batch) -> NoReturn:
    entry, kernel = _find_kernel(arguments, batch)
    if arguments.problem == "settled":
        cause = "the reference weights require a gradient"
    elif arguments.problem != "entropic":
        cause = f"the {arguments.problem} solver has no CUDA kernel"
    elif entry is None:
        cause = f"backend={arguments.get_option('backend')!r} does not select the fused kernel"
    elif batch.targets.rows() == 0:
        cause = "the batch has no samples"
    elif kernel is None:
        cause = "Triton is not installed"
    else:
        cause = (
            f"the fused kernel does not support a {arguments.dtype} solve from a reference of "
            f"shape {tuple(arguments.reference_points.shape)} to points of shape "
            f"{tuple(arguments.points.shape)}"
        )
    raise RuntimeError(
        f"This call cannot be captured in a CUDA graph: {cause}, so it needs the torch solver, "
        "which synchronizes with the host. Run it outside the capture."
    )
