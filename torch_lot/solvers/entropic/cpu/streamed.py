"""One target that is too large to store, streamed by all the threads."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ....kernels.interface import Inputs
from ...jit.lanes import LANES
from ...jit.threads import arrays, share
from ...standardising import Standardised
from ..adjoint import Adjoint, probe, rounding_doubt, weak_links_matter
from ..problem import Problem
from .adjoint import MULTIPLIER, OFFSET, VECTORS, Gauge
from .gibbs import PANEL
from .streaming import stream_sums
from .streaming_adjoint import Found, Slope, balance_stream, stream_gradients, stream_system

PARTS = 64
LINKS = 2**24  # entries of all the parts' links together


def _untiled(parts: ndarray, size: int) -> Tensor:
    """The sum ``(1, lines, m)`` of the parts' tiles over the reference."""
    tiles = parts.sum(0).swapaxes(0, 1)
    return torch.from_numpy(tiles.reshape(1, len(tiles), tiles.shape[1] * LANES)[..., :size])


class StreamedKernel:
    """A :class:`~torch_lot.solvers.entropic.ascent.Kernel` for one target. It is never stored."""

    def __init__(self, target: Standardised, parts: int = PARTS) -> None:
        self.points, self.weights = arrays(target.points[0].T, target.weights[0])
        count, panel = len(self.weights), PANEL * LANES
        self.length = -(-count // (parts * panel)) * panel
        self.parts = -(-count // self.length)

    def build(self, slopes: Tensor, logits: Tensor) -> None:
        """See :meth:`torch_lot.solvers.entropic.ascent.Kernel.build`."""
        self.slopes, self.logits = arrays(slopes[0].T, logits[0])

    def tiles(self, lines: int, dtype: Any = np.float64) -> ndarray:
        """Zeros for each part to add to, in tiles over the reference."""
        return np.zeros((self.parts, -(-len(self.logits) // LANES), lines, LANES), dtype)

    def run(self, kernel: Any, scaling: ndarray, *arguments: Any) -> None:
        """Run a streaming kernel on all the parts."""
        stream = self.points, self.weights, self.length, self.slopes, self.logits, scaling
        share(kernel, range(self.parts), self.length * len(scaling), stream, *arguments)

    def sums(self, scaling: Tensor, moments: bool) -> Tensor:
        """See :meth:`torch_lot.solvers.entropic.ascent.Kernel.sums`."""
        size, dim = self.slopes.shape
        parts = self.tiles(1), self.tiles(moments * dim)
        self.run(stream_sums, *arrays(scaling[0]), *parts)
        return torch.cat([_untiled(each, size) for each in parts], 1).to(scaling.dtype)


def _balance(kernel: StreamedKernel, slope: Slope, gauge: Gauge) -> float:
    """The first pass. It leaves the multipliers in the slope's vectors, and returns their doubt."""
    vectors, size = slope.vectors, len(slope.weights)
    links = kernel.tiles(-(-size // 4) * 4, vectors.dtype)
    sums = np.empty((kernel.parts, OFFSET, vectors.shape[1]))
    kernel.run(stream_system, np.ones_like(kernel.logits), slope[:], links, sums)
    vectors[:OFFSET] = sums.sum(0)
    weights = np.pad(slope.weights, (0, vectors.shape[1] - size))
    return balance_stream(links.sum(0), vectors, weights, size, gauge)


def pull_back(
    problem: Problem, potentials: Tensor, maps: Tensor, slope: Tensor, wanted: Inputs[bool]
) -> Adjoint:
    """:func:`..adjoint.pull_back` for one row. All of its points' gradient is in ``points``."""
    (_, count, size, dim), epsilon = problem.shape, problem.epsilon
    y, b, width = problem.reference.points, problem.reference.weights, -(-size // LANES) * LANES
    kernel = StreamedKernel(problem.target, min(PARTS, LINKS // width**2))
    kernel.build(y / epsilon, potentials / epsilon + b.log())
    vectors = np.zeros((VECTORS, width), kernel.points.dtype)
    vectors[OFFSET, :size] = ((slope * maps).sum(2) / b).where(b > 0, 0)[0].numpy()
    gradient, reference, weights = arrays(slope[0], y[0].T, b[0])
    given = Slope(gradient, reference, weights, epsilon, vectors)
    doubt = _balance(kernel, given, (weak_links_matter(wanted), probe(b)[0].numpy()))

    found = Found(
        warmth=np.zeros(kernel.parts),
        reference_points=kernel.tiles(dim)[: kernel.parts * wanted.reference_points],
        points=np.zeros((count * wanted.points, dim), vectors.dtype),
        weights=np.zeros(count * wanted.weights, vectors.dtype),
    )
    kernel.run(stream_gradients, np.ones_like(kernel.logits), given[:], found[:])
    multipliers = torch.from_numpy(vectors[None, MULTIPLIER, :size])
    by_reference = _untiled(found.reference_points, size).to(slope.dtype)
    result = by_reference if wanted.reference_points else slope
    rounding = rounding_doubt(problem, multipliers, slope, result)
    return Adjoint(
        carried=slope.new_zeros(1, 1, 1),
        points=torch.from_numpy(found.points).T[None],
        weights=torch.from_numpy(found.weights)[None],
        reference_points=by_reference,
        reference_weights=multipliers,
        warmth=slope.new_full((1, 1), found.warmth.sum()),
        doubt=rounding.fmax(rounding.new_tensor(doubt).clamp_max(1)),
    )
