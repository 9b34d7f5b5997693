"""Draw measures whose points came from a grid as that grid, warped, rather than as dots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import Block
from .lattice import Lattice, find
from .numerics import normalise, or_one, root
from .pixels import Spacing, pixel_steps
from .storage import Storage
from .warping import warp

FEWEST = 128  # cells; a coarser grid says too little about the shape between its points
CHUNK = 2**17  # cells that are drawn at once
EVEN = 0.36  # the squared blur, in pixels, from which a map glides over them, and does not snap


class Origin(NamedTuple):
    """What is known of the measures that embeddings stand for."""

    points: Tensor | None  # (m, d): the reference that each row is a map of, if there is just one
    blur: Tensor | float  # of those maps
    has_mass: bool = False  # whether the weights are in the data's units
    signed: bool = False  # whether each row is a positive map, and then a negative one


class Mesh(NamedTuple):
    """The grid that some rows' points came from."""

    starts: Tensor  # (m, d), in float64
    lattice: Lattice
    places: Tensor  # (m,), in that lattice


def radius(points: Tensor, weights: Tensor) -> Tensor:
    """The mean distance ``(b,)`` of points ``(b, m, d)`` from their centres."""
    return (weights * root((points - weights[:, None] @ points).square().sum(2))).sum(1)


def along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each axis by its matrix ``(old, new)``."""
    for matrix in matrices:
        values = values.movedim(0, -1) @ matrix
    return values


@torch.no_grad()
def bias(mass: Tensor, lattice: Lattice, width: float) -> Tensor:
    """How far ``(d, *shape)`` a blur of this width moves a grid that is mapped onto itself.

    Points are drawn towards more mass, which would leave a bright rim inside each edge. To first
    order a map onto anything else has the same bias.
    """
    gaps = [axis[:, None] - axis for axis in lattice.axes(mass.device)]
    kernels = [torch.threshold((each / width).square().div(-2).exp(), 1e-30, 0) for each in gaps]
    scaling = mass.sqrt()
    for _ in range(8):  # the symmetric form of Sinkhorn's iteration
        scaling = (scaling * mass / or_one(along_axes(scaling, kernels))).sqrt()
    moments = [
        along_axes(scaling, [*kernels[:k], kernels[k] * gaps[k], *kernels[k + 1 :]])
        for k in range(len(gaps))
    ]
    return torch.stack(moments) / or_one(along_axes(scaling, kernels))


def grid_of(storage: Storage, origin: Origin | None) -> Mesh | None:
    """The rows' mesh, if their points came from a grid."""
    starts = storage.points[0] if storage.offsets is None and len(storage.points) == 1 else None
    starts = starts if origin is None else origin.points
    if starts is None or len(starts) < FEWEST or starts.shape[1] == 1:
        return None
    starts = torch.func.debug_unwrap(starts).detach().to(storage.points.device, torch.float64)
    return None if (found := find(starts)) is None else Mesh(starts, *found)


def spacing_of(
    storage: Storage, origin: Origin | None, mesh: Mesh | None, grid: Sequence[int]
) -> Spacing:
    """That which fits the reference's grid into this one, if it has units that the maps share."""
    if origin is None or not storage.rows() or mesh is None:
        return None
    starts, (_, steps, shape), _ = mesh
    extents = [step * count for step, count in zip(steps, shape, strict=True)]
    points, weights = (each[None].detach() for each in storage.row(0))
    before, after = (radius(x, normalise(weights)[0]) for x in (starts[None], points.double()))
    if 2 / 3 < max(extents) < 6 or not before / 3 < after < before * 3:  # images span 2 by default
        return None
    return [extent / count for extent, count in zip(extents, grid, strict=True)]


def render_mesh(
    storage: Storage, origin: Origin | None, mesh: Mesh, grid: Sequence[int], spacing: Spacing
) -> Tensor:
    """See :meth:`torch_lot.Measures.to_images`. There must be at least one row."""
    starts, lattice, places = mesh
    steps = starts.new_tensor(pixel_steps(grid, spacing))
    stretch, images, own = (-1, *[1] * (len(grid) + 1)), [], None
    length = max(CHUNK // max(math.prod(lattice.shape), math.prod(grid)), 1)
    for start in range(0, storage.rows(), length):
        block = Block.of(storage, slice(start, start + length))
        weights = normalise(block.weights)[0]
        points = block.points.double().expand(len(weights), -1, -1)
        mass, variances = lattice.summed(weights, places), weights.new_zeros(len(weights))
        ends = lattice.summed(points.movedim(2, 0) * weights, places) / or_one(mass)
        if origin is not None:  # the rows share the reference's weights
            before, after = radius(starts[None], weights[:1]).item(), radius(points, weights)
            if (blur := float(origin.blur)) and before:
                own = bias(mass[0], lattice, blur * before)[:, None] if own is None else own
                ends = ends - own * (after / before).view(stretch[:-1])
            variances = (EVEN - (blur * after / steps.min()).square()).clamp_min(0)
        pixels = ends / steps.view(stretch) + starts.new_tensor(grid).view(stretch) / 2
        images.append(warp(mass, pixels, grid, variances))
    return torch.cat(images)[:, None]
