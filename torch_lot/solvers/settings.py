"""The solver's settings. This is their one list: the operator and the layer are made from it."""

import math
from dataclasses import dataclass, fields
from numbers import Real

from ..kernels.constants import BLUR_RANGE
from ..kernels.interface import KernelSettings
from ..measures.validation import check_counts

BACKEND_NAMES = ("auto", "fused", "geomloss", "keops")
REACH_RANGE = 1e-3, 1e4


@dataclass(frozen=True)
class Settings:
    """The arguments that :class:`~torch_lot.LOTEmbedding` documents, less its own."""

    blur: float = 0.1  # the widest default
    backend: str = "auto"
    channels: int = 1
    tol: float = 1e-3
    max_iter: int = 10_000
    on_empty: str = "raise"

    def __post_init__(self) -> None:
        least, most = BLUR_RANGE
        if not isinstance(self.blur, Real) or not (self.blur == 0 or least <= self.blur <= most):
            raise ValueError(f"blur must be 0 (exact) or in [1e-6, 1e6], not {self.blur}.")
        if self.backend not in BACKEND_NAMES:
            raise ValueError(f"backend must be one of {list(BACKEND_NAMES)}, not {self.backend!r}.")
        if not 0 < self.tol < math.inf:
            raise ValueError(f"tol must be positive and finite, not {self.tol}.")
        check_counts(channels=self.channels, max_iter=self.max_iter)
        if self.on_empty not in ("raise", "zeros"):
            raise ValueError(f'on_empty must be "raise" or "zeros", not {self.on_empty!r}.')


AnySettings = Settings | KernelSettings  # both have blur, backend, tol and max_iter


def check_reach(reach: float, blur: float | None) -> None:
    """Refuse what unbalanced transport cannot take."""
    least, most = REACH_RANGE
    if not isinstance(reach, Real) or not least <= reach <= most:
        raise ValueError(
            f"reach must be a plain number in [{least:g}, {most:g}], not {reach!r}. It is relative "
            "to the reference's size. For an endless one, use a LOTEmbedding."
        )
    if blur == 0:
        raise ValueError("Unbalanced transport has no exact solver: give a positive blur.")


NAMES = tuple(field.name for field in fields(Settings))
