"""A base for modules that are fitted from sums over their training features."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from ..measures.conversion import tensors
from ..measures.numerics import or_one
from .moments.rows import Rows


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """The type in which features of this type are worked on."""
    return torch.promote_types(dtype, torch.float32)


def centred(rows: Rows) -> tuple[Rows, Tensor]:
    """The rows less their mean, and that mean."""
    first = rows.first()
    mean = first + rows.mean(lambda x, _: x.sub_(first).sum(0), rows.width)
    return rows.then(lambda x, _: x.sub_(mean)), mean


def scales(rows: Rows, floor: float = 0.01) -> Tensor:
    """The deviations of centred rows, held above ``floor`` times their RMS.

    That keeps the noise in a constant feature small.
    """
    variance = rows.mean(lambda x, _: x.square_().sum(0), rows.width)
    return or_one(variance.clamp_min(floor**2 * variance.mean()).sqrt())


class ClosedForm(nn.Module):
    """The ways to fit :class:`~torch_lot.Standardize` and the closed-form heads."""

    mean: Tensor  # of the training features

    @torch.no_grad()
    def fit(self, features: Tensor, labels: Tensor | None = None) -> Self:
        """Fit to the training features ``(B, features)``, and for a head, to their labels."""
        features, labels = tensors((features, labels))
        self._check_labels(labels)
        self.fit_rows(Rows.of_tensors(features, labels, len(self.mean)))
        return self

    @torch.no_grad()
    def fit_batches(
        self, batches: Iterable[Tensor | tuple[Tensor, Tensor]], *, distributed: bool = False
    ) -> Self:
        """Fit as :meth:`fit` does, to features that may not fit in memory.

        Args:
            batches: Of ``(features, labels)``. They are read once, and past 256 MiB are kept in a
                temporary file.
            distributed: Whether each process of ``torch.distributed`` gives its own share. All
                must call this, and all get the fit to the whole.
        """

        def labelled(batch: Tensor | tuple[Tensor, Tensor]) -> Tensor | tuple[Tensor, Tensor]:
            self._check_labels(batch[1] if isinstance(batch, tuple | list) else None)
            return batch

        width, device = len(self.mean), self.mean.device
        self.fit_rows(Rows.of_batches(map(labelled, batches), width, device, distributed))
        return self

    def _check_labels(self, labels: Tensor | None) -> None:
        """Refuse labels that this module cannot be fitted to."""

    def fit_rows(self, rows: Rows) -> None:
        """Fit to rows that have been checked."""
        raise NotImplementedError
