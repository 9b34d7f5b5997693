"""Decide which rows go to the grid solver, and move their values to a lattice and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.constants import MAX_UNCOMPRESSED_RADIUS
from ....kernels.interface import Batch
from ....measures import Storage
from ....measures.lattice import check_cells, find
from ...method import Side
from ...settings import AnySettings
from .image import Image

# With fewer reference points that have weight, or pairs of such points, the point solver is faster.
# Its backward pass factors a matrix, and so falls behind sooner.
FEWEST, FEWEST_PAIRS, FEWEST_PAIRS_BACK = 400, 2**19, 2**17


class Placed(NamedTuple):
    """One row of a block, on its lattice in standard units."""

    image: Image
    members: Tensor  # (k,): the row's points that are on it
    places: Tensor  # (k,): where
    length: int  # of all the row's points

    def spread(self, values: Tensor) -> Tensor:
        """Sum the points' values ``(c, n)`` in their cells, as ``(c, *shape)``."""
        return self.image.lattice.summed(values[:, self.members].double(), self.places)

    def gathered(self, field: Tensor) -> Tensor:
        """Each point's values ``(c, n)`` in a field ``(c, *shape)``; zero for those left out."""
        values = field.new_zeros(len(field), self.length)
        return values.index_copy_(1, self.members, field.flatten(1)[:, self.places])


def is_possible(settings: AnySettings, size: int, dim: int) -> bool:
    """Whether the settings and a reference's shape allow this solver. It reads no values."""
    return settings.backend == "auto" and size >= FEWEST and dim in (2, 3)


def is_large(count: int, size: int, backward: bool) -> bool:
    """Whether this solver is the faster, for so many target and reference points with weight."""
    return size >= FEWEST and count * size >= (FEWEST_PAIRS_BACK if backward else FEWEST_PAIRS)


def _is_grid(measures: Storage, row: int) -> bool:
    points, weights = measures.row(row)
    return any(find(each) is not None for each in (points[weights != 0], points))


def may_suit(batch: Batch, settings: AnySettings, backward: bool = False) -> bool:
    """A quick look at a whole batch: at its sizes, its references and its fullest target."""
    size, dim = batch.references.points.shape[-2:]
    if not is_possible(settings, size, dim) or not batch.targets.rows():
        return False
    if batch.targets.offsets is None and len(batch.targets.points) == 1 and size > 2**14:
        check_cells(max(size, batch.targets.longest()))
    count, fullest = batch.targets.counts().max(0)
    sizes = batch.references.counts().tolist()
    large = [k for k, each in enumerate(sizes) if is_large(int(count), each, backward)]
    return any(_is_grid(batch.references, k) for k in large) and _is_grid(
        batch.targets, int(fullest)
    )


def place(side: Side, row: int, whole: bool = False) -> Placed | None:
    """A usable row, if it lies on a grid. Unless ``whole``, that is cut to its weighty points."""
    block, standard = side.row(row)
    window, weights = side.block.window, standard.weights[0]
    real = torch.ones_like(weights, dtype=torch.bool) if window is None else window.real[row]
    if standard.extent > MAX_UNCOMPRESSED_RADIUS:
        return None
    for kept in (real,) if whole else (weights > 0, real):
        members = kept.nonzero()[:, 0]
        if (found := find(block.points[0, members])) is not None:
            lattice = found[0].standardised(
                standard.centre.view(-1).tolist(), standard.scale.item()
            )
            cells = lattice.summed(weights[members].double(), found[1])
            return Placed(Image(lattice, cells / cells.sum()), members, found[1], len(weights))
    return None
