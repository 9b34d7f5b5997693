"""Tensors that hold something for a whole batch, and each pair's part of them.

Every one has the targets' rows, or their stored points, on its first axis. That holds for
gradients too: a reference or a grid that the rows share gets a gradient from each row, and
autograd sums them. So two batches laid end to end are a batch, which is how ``vmap`` runs.
"""

from torch import Tensor

from ..kernels.interface import Batch, Inputs, SavedState, SolverOutput
from .method import Method, Pair


def _reference_shape(batch: Batch) -> tuple[int, ...]:
    stored = batch.references.weights.shape
    return tuple(stored) if batch.paired else (batch.targets.rows(), *stored)


def _own(batch: Batch, pair: Pair, tensor: Tensor) -> Tensor:
    """The part for the pair's reference, of a tensor with an entry for each reference point."""
    return tensor if batch.paired else tensor[:, pair.number]


def value_shape(method: Method, batch: Batch) -> tuple[int, ...]:
    """Of all values, such as maps ``(rows, R, m, d)``."""
    return *batch.shape(), *method.shape(*batch.references.points.shape[-2:])


def input_shapes(batch: Batch) -> Inputs[tuple[int, ...]]:
    """Of gradients and tangents. Each input broadcasts to its shape."""
    target, reference = tuple(batch.targets.weights.shape), _reference_shape(batch)
    dim = batch.targets.points.shape[-1]
    return Inputs((*target, dim), target, (*reference, dim), reference, batch.shape())


def get_output_shapes(method: Method, batch: Batch, save: bool) -> tuple[tuple[int, ...], ...]:
    """Get the shapes of the values, of the scalars for each solve, and of the two saved states."""
    rows, (target_width, reference_width) = batch.shape(), method.memo_widths if save else (0, 0)
    *stored, dim = batch.references.points.shape
    reference = batch.references.weights.shape if batch.paired else (rows[0], *stored)
    return (
        (*rows, *method.shape(stored[-1], dim)),
        rows,
        (*batch.targets.weights.shape, rows[1], target_width),
        (*reference, reference_width),
    )


def add_memo(batch: Batch, pair: Pair, total: SavedState, memo: SavedState) -> None:
    """Store a pair's memo."""
    if total.target.numel():
        pair.target.block.add_to(total.target[..., pair.number, :], memo.target)
    pair.reference.block.add_to(_own(batch, pair, total.reference), memo.reference)


def read_memo(batch: Batch, pair: Pair, total: SavedState) -> SavedState:
    """A pair's memo."""
    return SavedState(
        pair.target.block.read(total.target[..., pair.number, :]),
        pair.reference.block.read(_own(batch, pair, total.reference)),
    )


def read_inputs(batch: Batch, pair: Pair, totals: Inputs[Tensor | None]) -> Inputs[Tensor | None]:
    """A pair's part of each tangent that the batch has."""
    target, reference = pair.target.block, pair.reference.block
    *measures, blur = totals
    parts = [None if x is None else target.read(x) for x in measures[:2]]
    parts += [None if x is None else reference.read(_own(batch, pair, x)) for x in measures[2:]]
    return Inputs._make([*parts, None if blur is None else blur[target.rows, pair.number]])


def add_inputs(
    batch: Batch, pair: Pair, totals: Inputs[Tensor | None], parts: Inputs[Tensor | None]
) -> None:
    """Add a pair's gradients to those that the batch has."""
    for name, total, part in zip(Inputs._fields, totals, parts, strict=True):
        if total is None or part is None:
            continue
        if name == "blur":
            total[pair.target.block.rows, pair.number] = part.to(total.dtype)
        elif name.startswith("reference"):
            pair.reference.block.add_to(_own(batch, pair, total), part)
        else:
            pair.target.block.add_to(total, part)


def _get_point_mask(batch: Batch, mask: Tensor) -> Tensor:
    """Convert a mask of rows to an index of a tensor that has an entry for each stored point."""
    return mask if batch.targets.offsets is None else batch.targets.per_point(mask)


def fill_output_rows(batch: Batch, output: SolverOutput, mask: Tensor, value: float) -> None:
    """Set the values and errors of the rows in ``mask`` ``(B,)``, and zero their other results."""
    output.values[mask] = output.error[mask] = value
    output.iterations[mask] = output.saved.reference[mask] = 0
    output.saved.target[_get_point_mask(batch, mask)] = 0


def fill_gradient_rows(
    batch: Batch, gradients: Inputs[Tensor | None], mask: Tensor, value: float
) -> None:
    """Set the gradients of the rows in ``mask`` ``(B,)`` to ``value``."""
    for name, gradient in zip(Inputs._fields, gradients, strict=True):
        if gradient is not None:
            gradient[_get_point_mask(batch, mask) if name in ("points", "weights") else mask] = (
                value
            )
