"""The block loop: run a torch solver over a batch, for its values, gradients or plans."""

import torch
from torch import Tensor

from ..kernels.interface import Batch, Inputs, SavedState, SolverOutput
from ..measures.precision import full_precision
from . import layout, validation
from .method import Method
from .pairs import pairs, shown, targets


def solve(
    solver: Method, batch: Batch, save: bool, output: SolverOutput, rows: Tensor | None
) -> None:
    """Solve ``rows`` (None for all), which are zeros in ``output``. Then raise or warn for them."""
    blocks = targets(solver, batch, rows=rows)
    with full_precision(output.values.device), torch.inference_mode():  # it has lower overhead
        for pair in shown(pairs(solver, batch, given=blocks), batch):
            solution, index = solver.solve(pair, save), (pair.target.block.rows, pair.number)
            error = validation.marked(solution.error, pair, solver.settings)
            output.values[index] = solution.values.to(solver.dtype)
            output.error[index] = error.to(solver.dtype)
            output.iterations[index] = solution.iterations
            if solution.memo is not None:
                layout.add_memo(batch, pair, output.saved, solution.memo)
    validation.review(batch, output.error, solver.settings)


def compute_vjp(
    solver: Method,
    batch: Batch,
    saved: SavedState,
    grad_output: Tensor,
    gradients: Inputs[Tensor | None],
    rows: Tensor | None,
) -> None:
    """Compute the VJP of ``rows`` (None for all), which are zeros in the non-None ``gradients``."""
    needs_input_grad: Inputs[bool] = Inputs._make(gradient is not None for gradient in gradients)
    non_converged = validation.Shortfall(batch)
    with full_precision(grad_output.device), torch.inference_mode():
        for pair in pairs(solver, batch, True, targets(solver, batch, whole=True, rows=rows)):
            pair_state = layout.read_memo(batch, pair, saved)
            pair_grad_output = grad_output[pair.target.block.rows, pair.number]
            result = solver.pull_back(pair, pair_state, pair_grad_output, needs_input_grad)
            layout.add_inputs(batch, pair, gradients, result.inputs)
            non_converged.note(pair, result.short)
    non_converged.warn(solver.settings)


def compute_plans(solver: Method, batch: Batch, saved: SavedState) -> Tensor:
    """Compute the dense plans ``(rows, R, N, m)``, padded to the longest row."""
    shape = *batch.shape(), batch.targets.longest(), batch.references.longest()
    plans = batch.targets.points.new_zeros(shape, dtype=solver.dtype)
    with full_precision(plans.device):
        for pair in pairs(solver, batch, whole=True):
            plan = solver.plan(pair, layout.read_memo(batch, pair, saved))
            plans[pair.target.block.rows, pair.number, : plan.shape[1]] = plan.to(solver.dtype)
    return plans
