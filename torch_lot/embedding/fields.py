"""Maps as fields: on the reference's grid, and between its points."""

import torch
from torch import Tensor

from ..measures.lattice import Lattice
from ..measures.numerics import normalise, or_one, root
from ..measures.warping import differences

RIDGE_FACTOR = 1e-3  # of the neighbors' variance; it regularizes the local linear fit
CHUNK_ELEMENTS = 2**22  # in memory at once, for a chunk of new points


def scatter_to_grid(values: Tensor, lattice: Lattice, indices: Tensor) -> Tensor:
    """Values ``(..., m)`` of the reference's points as ``(..., *shape)``, with zeros elsewhere."""
    flat = values.new_zeros(*values.shape[:-1], torch.Size(lattice.shape).numel())
    return flat.index_copy(-1, indices, values).unflatten(-1, lattice.shape)


def compute_volume_change(shifts: Tensor, has_weight: Tensor, lattice: Lattice) -> Tensor:
    """The Jacobian determinant ``(..., *shape)`` of displacements ``(..., d, *shape)``."""
    dim, derivatives = len(lattice.shape), []
    for axis, step in enumerate(lattice.step, -dim):
        before, after = differences(shifts.movedim(axis, -1), has_weight.movedim(axis, -1), 0.0)
        derivatives.append(((before + after) / (2 * step)).movedim(-1, axis).movedim(-dim - 1, -1))
    jacobians = torch.stack(derivatives, -1) + torch.eye(dim).to(shifts)
    return torch.linalg.det(jacobians).where(has_weight, 1)


def _compute_interpolation_weights(offsets: Tensor) -> Tensor:
    """Weights ``(n, k)`` that evaluate a local linear fit, from the neighbors' offsets.

    The last neighbor has no weight, so the result does not jump as neighbors come and go.
    """
    gaps = root(offsets.square().sum(2))
    gaps = gaps / or_one(gaps[:, -1:])
    proximity = ((1 + 1e-6 - gaps) / (gaps + 1e-9)).square()
    weights = proximity / proximity.sum(1, keepdim=True)
    center = weights[:, None] @ offsets
    spread = ((offsets - center) * weights[..., None]).mT @ (offsets - center)
    ridge = RIDGE_FACTOR * or_one(spread.diagonal(dim1=1, dim2=2).sum(1))
    spread = spread + ridge[:, None, None] * torch.eye(offsets.shape[2]).to(spread)
    return weights * (1 - ((offsets - center) @ torch.linalg.solve(spread, center.mT))[..., 0])


def interpolate_maps(maps: Tensor, reference: Tensor, weights: Tensor, points: Tensor) -> Tensor:
    """Maps ``(b, m, d)`` of one reference ``(m, d)``, at new points ``(n, d)``.

    What is fitted is the map less a plain scaling, so that shifts and scalings extend exactly.
    """
    from scipy.spatial import KDTree

    has_weight = weights > 0
    maps, reference = maps[:, has_weight].double(), reference[has_weight].double()
    weights = normalise(weights[has_weight][None])[0][0]
    before, after = (
        root((x - (weights @ x).unsqueeze(-2)).square().sum(-1) @ weights)
        for x in (reference, maps)
    )
    scale = (after / or_one(before))[:, None, None]
    residuals, (size, dim) = maps - scale * reference, reference.shape
    count, tree, parts = min(4 * dim + 4, size), KDTree(reference.numpy(force=True)), []
    for chunk in points.double().split(max(CHUNK_ELEMENTS // (count * dim * max(len(maps), 1)), 1)):
        indices = tree.query(chunk.numpy(force=True), [*range(1, count + 1)])[1]
        neighbors = torch.from_numpy(indices).to(chunk.device)
        weights = _compute_interpolation_weights(reference[neighbors] - chunk[:, None])
        parts.append(scale * chunk + (residuals[:, neighbors] * weights[..., None]).sum(2))
    return torch.cat(parts, 1)
