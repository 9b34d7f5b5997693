"""The unbalanced embedding as a layer."""

from typing import Any

import torch
from torch import Tensor

from ..embedding.features import check_mass_options
from ..embedding.transport import compute_maps_and_growth
from ..measures import Measures
from ..measures.validation import has_values
from ..solvers.settings import check_reach
from .embedding import LOTEmbedding


class UnbalancedEmbedding(LOTEmbedding):
    """Embed measures whose parts differ in mass: each reference point may move, grow or shrink.

    With both sides in units of the reference's mean distance from its centre, and of mass 1, the
    plan ``P`` minimises ``<P, |x - y|^2 / 2> + blur^2 KL(P | a b^T) + reach^2 (KL(P 1 | a) +
    KL(P^T 1 | b))``. Reference point ``j`` gives the ``d + 1`` features ``(sum_i P_ij (x_i - y_j),
    kappa sum_i P_ij) / sqrt(b_j R)``, in the data's units, where ``kappa`` is ``sqrt(2) reach``
    such units. Mass that is out of reach gives none, so **the reference must lie among the data**.

    :meth:`transport` gives an :class:`UnbalancedTransport`, and :meth:`inverse` gives measures
    whose weights have grown or shrunk. ``state_dict`` also holds ``reach`` and ``keep_mass``.

    Args:
        reference: As for :class:`LOTEmbedding`, in the data's own place and units.
        reach: About how far mass moves before it is cheaper to make it anew, relative to the
            reference's mean distance from its centre. It is in [0.001, 10000].
        blur: As in :class:`LOTEmbedding`, but relative to that same distance, and not 0.
        keep_mass: Whether to multiply the features by the root of each measure's total weight.
            Without weights that is its number of points.
        options: The other arguments of :class:`LOTEmbedding`.

    Example:
        >>> layer = UnbalancedEmbedding(torch.tensor([[-1.0], [1.0]]), reach=0.3, blur=0.01)
        >>> cells = torch.tensor([[[-1.0], [-1.0], [-1.0], [1.1]]])
        >>> moved = layer.transport(cells)
        >>> moved.maps.flatten().round(decimals=2), moved.growth.flatten().round(decimals=2)
        (tensor([-1.0000,  1.1000]), tensor([1.5000, 0.5000]))
    """

    reach: float

    def __init__(
        self,
        reference: Measures | Tensor,
        *,
        reach: float = 1.0,
        blur: float | None = None,
        keep_mass: bool = False,
        **options: Any,
    ) -> None:
        check_reach(reach, blur)
        super().__init__(reference, blur=blur, **options)
        self.reach, self.keep_mass = reach, keep_mass

    def _check_unbalanced(self, name: str, value: Any) -> None:
        if name == "reach":
            check_reach(value, None)
        else:
            check_mass_options(self.log_mass, self.signed, value)

    def _note_blur(self, blur: float) -> None:
        check_reach(1.0, blur)
        super()._note_blur(blur)

    def get_extra_state(self) -> Tensor:
        """The reach and ``keep_mass``, as a tensor, which every format can store."""
        return torch.tensor([self.reach, self.keep_mass], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Take them back."""
        if has_values(state):
            self.reach, self.keep_mass = state[0].item(), bool(state[1])

    def _placed(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        given = self.reference_points, self.reference_weights
        maps, growth = compute_maps_and_growth(
            values.unflatten(1, given[1].shape), *given, self.reach
        )
        return maps.flatten(1, 2), weights * growth.flatten(1, 2)

    def extra_repr(self) -> str:
        """The same, with the reach."""
        return f"{super().extra_repr()}, reach={self.reach:g}{', keep_mass=True' * self.keep_mass}"
