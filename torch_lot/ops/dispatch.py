"""The entry point: validate a solve's arguments, and run it eagerly or through an operator."""

import torch
from torch import Tensor

from ..kernels.interface import Batch, SolverOutput
from ..measures.modes import has_active_transform, is_plain_eager
from ..solvers import validation
from ..solvers.methods import METHODS
from ..solvers.settings import Settings
from . import autograd, eager
from .arguments import SolveArguments, get_options
from .blur import compute_blur
from .operators import unflatten_output
from .scaling import compute_feature_scales


def _select_map_problem(batch: Batch, settings: Settings, is_compiling: bool) -> str:
    if not settings.blur:
        return "exact"
    weights = batch.references.weights
    if weights.requires_grad and torch.is_grad_enabled():
        return "settled"
    may_be_transformed = not is_compiling and has_active_transform()
    return "settled" if may_be_transformed and autograd.is_transformed(weights) else "entropic"


def make_arguments(
    batch: Batch,
    dtype: torch.dtype,
    settings: Settings,
    blur: Tensor | None = None,
    problem: str = "",
    parameter: float = 0.0,
    *,
    blur_change: Tensor | None = None,
    propagate_nan: bool = False,
    check_status: bool = True,
) -> SolveArguments:
    """Validate and collect the arguments of a solve.

    Args:
        batch: The targets and the references.
        dtype: The dtype of the values.
        settings: The solver's settings.
        blur: A differentiable scalar that replaces ``settings.blur``.
        problem: A key of ``METHODS``. The default gives maps, exact ones if ``settings.blur`` is 0.
        parameter: The reach, quantile count or blur of a problem that has its own parameter.
        blur_change: The scalar parameter of a learned blur, of which ``blur`` is then the base.
        propagate_nan: Whether a non-finite target gives NaN instead of raising ``ValueError``.
        check_status: Whether to synchronize with an asynchronous kernel, in order to raise, warn
            or fall back for its failed rows. Compiled and captured calls never do.
    """
    validation.check_devices(batch)
    targets, references, paired = batch
    points, is_compiling = targets.points, torch.compiler.is_compiling()
    problem = problem or _select_map_problem(batch, settings, is_compiling)
    if blur is None:  # only the entropic problem has a kernel that reads it on the device
        device = points.device if problem == "entropic" else "cpu"
        blur = torch.full((), settings.blur, dtype=torch.float64, device=device)
    elif blur.dim() != 0:
        raise ValueError(f"blur must be one number, not a tensor of shape {tuple(blur.shape)}.")
    elif not (blur.is_cpu and points.is_cpu) and blur.device != points.device:
        blur = blur.to(points.device, non_blocking=points.is_cuda)
    if blur_change is not None and (blur.requires_grad or not is_plain_eager(blur, blur_change)):
        blur, blur_change = compute_blur(blur, blur_change), None
    # A non-strict export keeps the check. In torch 2.11, Dynamo folds `is_exporting()` to True.
    if is_compiling and torch.compiler.is_dynamo_compiling():
        check_status = False
    arguments = SolveArguments(
        points,
        targets.weights,
        references.points,
        references.weights,
        blur,
        targets.offsets,
        references.offsets,
        paired,
        problem,
        parameter,
        dtype,
        get_options(settings),
        propagate_nan,
        check_status,
        blur_change,
    )
    differentiable = METHODS[problem].differentiable
    if torch.is_grad_enabled() and not all(differentiable):
        requires_grad = [tensor.requires_grad for tensor in arguments.get_inputs()]
        if any(requires_grad):
            validation.check_derivatives(differentiable, requires_grad)
    return arguments


def solve(arguments: SolveArguments, save: bool = False) -> SolverOutput:
    """Solve. The saved state is filled if ``save`` is true, or if a derivative needs it."""
    inputs = arguments.get_inputs()
    if is_plain_eager(*inputs):
        return eager.solve(arguments, inputs, save)
    run = autograd.solve
    if torch.compiler.is_exporting():
        run = torch.ops.torch_lot.solve_exported
    elif torch.compiler.is_compiling():
        from .traced import solve as run
    return unflatten_output(run(*arguments.resolve_blur().flatten(), save))


def solve_flat(arguments: SolveArguments, scale_features: bool) -> Tensor:
    """Solve for the values alone, as ``(B / channels, features)``.

    With ``scale_features``, each reference point's values are multiplied by ``sqrt(b_j / R)``.
    """
    inputs = arguments.get_inputs()
    if is_plain_eager(*inputs) and not inputs.reference_weights.requires_grad:
        return eager.solve_flat(arguments, inputs, scale_features)
    values, channels = solve(arguments).values, arguments.get_option("channels")
    if scale_features:
        values = values * compute_feature_scales(arguments.reference_weights, values.dtype)
    return values.flatten(1).unflatten(0, (values.shape[0] // channels, channels)).flatten(1)
