"""Where a pair's two sides lie: on points of their own, or on grids that all rows share.

Potentials are ``(b, n)``, in float64 and over epsilon, for the cost ``|x - y|^2 / 2``. Side 0 is
the target, and side 1 the reference.
"""

from typing import Protocol

from torch import Tensor

from ..method import Pair
from ..settings import Settings


class Space(Protocol):
    """The solver's view of a pair. Lengths are in blurs."""

    weights: list[Tensor]  # each side's (b, n), which sum to 1
    points: list[Tensor]  # each side's (b or 1, d, n)
    gap: Tensor  # (b, d, 1): by how much the target was moved towards the reference

    def answer(
        self, at: int, to: int, potential: Tensor, means: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Sinkhorn's answer ``at`` one side ``to`` a side's potential.

        With ``means``, also the mean ``(b, d, n)`` of the points that each is then coupled with.
        """

    def solve(
        self, rows: Tensor, start: Tensor | None, tol: float, max_iter: int
    ) -> tuple[Tensor, ...]:
        """Some rows' potential on the reference, their errors and their iterations."""

    def settle(
        self, rows: Tensor, potential: Tensor, own: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        """Improve some rows' potential, whose difference from their ``own`` is a gradient.

        A small error of the marginal can hide a large one of the potential, across weak links.
        It also returns which of the rows fell short.
        """


def weights_of(pair: Pair) -> list[Tensor]:
    """A bad or empty row, which the caller will name, is solved as a single point."""
    usable, sides = pair.target.standard.usable & pair.reference.standard.usable, []
    for side in pair[:2]:
        own = side.standard.weights.double().nan_to_num(0, 0, 0).mul_(usable[:, None])
        own[:, 0] += ~usable
        sides.append(own / own.sum(1, keepdim=True))
    return sides
