"""The arguments of one solve, and the flat form that torch operators and autograd take."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import Batch, Inputs
from ..measures import Storage
from ..solvers.method import Method
from ..solvers.methods import METHODS
from ..solvers.settings import NAMES, Settings
from .blur import compute_blur, read_blur

OPTION_NAMES = tuple(name for name in NAMES if name != "blur")  # the blur is a tensor here
INPUT_COUNT = len(Inputs._fields)


def get_options(settings: Settings) -> tuple[Any, ...]:
    """Get the settings in ``OPTION_NAMES``."""
    return tuple([getattr(settings, name) for name in OPTION_NAMES])


class SolveArguments(NamedTuple):
    """The five differentiable inputs, then the constants.

    Pickles store the fields by position, so a new field goes last and has a default.
    """

    points: Tensor
    weights: Tensor
    reference_points: Tensor
    reference_weights: Tensor
    blur: Tensor
    offsets: Tensor | None
    reference_offsets: Tensor | None
    paired: bool
    problem: str  # a key of METHODS
    parameter: float
    dtype: torch.dtype
    options: tuple[Any, ...]  # in the order of OPTION_NAMES
    propagate_nan: bool = False  # whether a non-finite target gives NaN instead of an error
    check_status: bool = True  # whether to read an asynchronous kernel's status
    # With this, `blur` is the base of a learned blur. The flat form lacks it: see `resolve_blur`.
    blur_change: Tensor | None = None

    @classmethod
    def unflatten(cls, flat: tuple[Any, ...]) -> tuple["SolveArguments", tuple[Any, ...]]:
        """Invert :meth:`flatten` on the start of ``flat``, and also return the remainder."""
        options, flags = flat[_OPTIONS_START:_OPTIONS_STOP], flat[_OPTIONS_STOP:_FLAT_LENGTH]
        return cls._make((*flat[:_OPTIONS_START], options, *flags, None)), flat[_FLAT_LENGTH:]

    def flatten(self) -> tuple[Any, ...]:
        """List the arguments of ``SCHEMA``."""
        assert self.blur_change is None
        return *self[:_OPTIONS_START], *self.options, self.propagate_nan, self.check_status

    def resolve_blur(self) -> "SolveArguments":
        """Apply ``blur_change`` to ``blur`` with differentiable torch operations."""
        if self.blur_change is None:
            return self
        return self._replace(blur=compute_blur(self.blur, self.blur_change), blur_change=None)

    def get_inputs(self) -> Inputs[Tensor]:
        """Get the differentiable tensors. For a learned blur, the last one is ``blur_change``."""
        blur = self.blur if self.blur_change is None else self.blur_change
        return Inputs(
            self.points, self.weights, self.reference_points, self.reference_weights, blur
        )

    def get_batch(self) -> Batch:
        """Get the measures, which may require gradients."""
        return Batch(
            Storage(self.points, self.weights, self.offsets),
            Storage(self.reference_points, self.reference_weights, self.reference_offsets),
            self.paired,
        )

    def detach_batch(self) -> Batch:
        """Get the measures, detached from autograd."""
        batch = self.get_batch()
        return Batch(batch.targets.detach(), batch.references.detach(), self.paired)

    def replace_measures(self, targets: Storage, references: Storage) -> "SolveArguments":
        """Make the same arguments for other measures."""
        return self._replace(
            points=targets.points,
            weights=targets.weights,
            offsets=targets.offsets,
            reference_points=references.points,
            reference_weights=references.weights,
            reference_offsets=references.offsets,
        )

    def get_option(self, name: str) -> Any:
        """Get one of the settings in ``OPTION_NAMES``."""
        return self.options[OPTION_NAMES.index(name)]

    def get_solver(self, needs_blur: bool = True) -> Method:
        """Get the torch solver. Reading the blur synchronizes, and shapes do not depend on it."""
        blur = read_blur(self.blur, self.blur_change) if needs_blur else Settings.blur
        return _make_solver(self.problem, self.parameter, self.dtype, blur, self.options)


_OPTIONS_START = SolveArguments._fields.index("options")
_OPTIONS_STOP = _OPTIONS_START + len(OPTION_NAMES)
_FLAT_LENGTH = _OPTIONS_STOP + 2


@lru_cache(maxsize=16)
def _make_solver(
    problem: str, parameter: float, dtype: torch.dtype, blur: float, options: tuple[Any, ...]
) -> Method:
    settings = Settings(blur, **dict(zip(OPTION_NAMES, options, strict=True)))
    return METHODS[problem](dtype, settings, parameter)


SCHEMA = ", ".join(
    [
        *(f"Tensor {name}" for name in Inputs._fields),
        "Tensor? offsets, Tensor? reference_offsets, bool paired",
        "str problem, float parameter, ScalarType dtype",
        *(f"{type(getattr(Settings, name)).__name__} {name}" for name in OPTION_NAMES),
        "bool propagate_nan, bool check_status",
    ]
)
