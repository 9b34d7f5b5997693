"""The interface between the operators and a fused kernel."""

from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..measures import Storage

T = TypeVar("T")


class RowStatus:
    """The int8 codes that a kernel writes for each target and reference.

    They are plain integers, which Numba and Triton both compile as constants.
    """

    SUCCESS = 0
    NEEDS_FALLBACK = 1  # invalid, not converged or not supported: the torch solver decides
    EMPTY = 2  # the target has no mass


class Batch(NamedTuple):
    """Each target against each of ``R`` references or, if ``paired``, against its own."""

    targets: Storage
    references: Storage
    paired: bool = False

    def shape(self) -> tuple[int, int]:
        """The number of targets, and of solves for each."""
        return self.targets.rows(), 1 if self.paired else self.references.rows()


class Inputs(NamedTuple, Generic[T]):
    """One value for each differentiable input. Shapes are those of a block of ``b`` rows."""

    points: T  # (b, n, d)
    weights: T  # (b, n), before normalization
    reference_points: T  # (b, m, d)
    reference_weights: T  # (b, m), before normalization
    blur: T  # (b,)


class SavedState(NamedTuple):
    """The float64 values for each point that a solve saves for its plan and its derivatives."""

    target: Tensor  # (b, n, width)
    reference: Tensor  # (b, m, width)


class Blur(NamedTuple):
    """Scalar tensors on the batch's device. The blur is ``base * exp(BLUR_CHANGE_RATE * change)``.

    A blur with a ``change`` is clamped to ``BLUR_RANGE``, and is differentiated with respect to
    ``change``. Otherwise it is differentiated with respect to ``base``.
    """

    base: Tensor
    change: Tensor | None = None


class KernelSettings(NamedTuple):
    """The arguments of a solve that are not tensors."""

    dtype: torch.dtype  # of the values
    tol: float
    max_iter: int
    on_empty: str
    parameter: float = 0.0  # the reach or the quantile count, for a problem that has one
    # Whether the values, and so grad_output, are features: maps times sqrt(b_j / R).
    scale_features: bool = False
    # The other fields are for CPU kernels, which take the blur as a number, differentiate with
    # respect to that number, and leave scale_features to their caller.
    blur: float = 0.0
    problem: str = "entropic"
    backend: str = "auto"
    propagate_nan: bool = False  # whether the backward pass can meet non-finite targets


class SolverOutput(NamedTuple):
    """The results for ``B`` targets and ``R`` references. All are contiguous."""

    values: Tensor  # (B, R, ...), such as maps (B, R, m, d)
    error: Tensor  # (B, R), the L1 marginal error
    iterations: Tensor  # (B, R), int64
    saved: SavedState  # (*weights.shape, R, width) and (B, R, m, width); width 0 saves nothing
    status: Tensor  # (B, R), a RowStatus


class FusedKernel(Protocol):
    """Compiled code that takes each row of a batch from its storage to its values or gradients.

    A CUDA kernel never synchronizes with the host, and writes every element of its outputs. A row
    that fails is NaN there. An empty row's values and gradients are zero if ``on_empty="zeros"``,
    and NaN otherwise. A CPU kernel leaves rows whose status is not ``SUCCESS`` undefined. Its
    forward outputs start as zeros, except for the values, and its ``supports_batch`` may read data.
    """

    def supports_batch(
        self, batch: Batch, settings: KernelSettings, needs_input_grad: Inputs[bool] | None = None
    ) -> bool:
        """Decide from shapes and dtypes, for the forward pass or else for these gradients."""

    def run_forward(
        self, batch: Batch, blur: Blur, settings: KernelSettings, output: SolverOutput
    ) -> None:
        """Fill ``output``, including its status."""

    def run_backward(
        self,
        batch: Batch,
        blur: Blur,
        settings: KernelSettings,
        saved: SavedState,
        grad_output: Tensor,
        gradients: Inputs[Tensor | None],
    ) -> Tensor:
        """Fill the gradients that are not None, and return the status ``(B, R)``.

        Args:
            batch: The inputs of the forward pass.
            blur: Likewise.
            settings: Likewise.
            saved: ``output.saved`` of the forward pass.
            grad_output: The gradient with respect to the values, with any strides.
            gradients: Each row's part: points ``(*weights.shape, d)``, weights ``weights.shape``,
                reference points ``(B, R, m, d)`` and blur ``(B, R)``. On CUDA they may have any
                floating dtype, and the points' gradient any strides. The others are contiguous.
        """
