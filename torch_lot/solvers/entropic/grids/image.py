"""A measure as weights on a lattice, and its coarser forms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....measures.lattice import Lattice


class Image(NamedTuple):
    """Weights on a lattice."""

    lattice: Lattice
    weights: Tensor  # (*shape,) or (rows, *shape), in float64

    def pooled(self, widest: float) -> "Image":
        """Join cells in powers of two, until another doubling would be over ``widest``."""
        weights, (origin, step, _) = self.weights, map(list, self.lattice)
        for axis, count in enumerate(self.lattice.shape):
            factor = min(2 ** max(math.floor(math.log2(widest / step[axis])), 0), count)
            later = len(step) - 1 - axis
            weights = torch.nn.functional.pad(weights, [0, 0] * later + [0, -count % factor])
            weights = weights.unflatten(-1 - later, (-1, factor)).sum(-1 - later)
            origin[axis] += step[axis] * (factor - 1) / 2
            step[axis] *= factor
        return Image(
            Lattice(tuple(origin), tuple(step), tuple(weights.shape[-len(step) :])), weights
        )
