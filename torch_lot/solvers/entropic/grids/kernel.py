"""The Gibbs kernel between two grids, which is applied an axis at a time and never stored."""

import math

import torch
from torch import Tensor

from ....measures.lattice import Lattice
from .image import Image
from .sweeps import logs_of, sweep


class Gaussian:
    """``exp(-|x - y|^2 / (2 epsilon))``, from one lattice to another."""

    def __init__(
        self, start: Lattice, end: Lattice, blur: float, dtype: torch.dtype, device: torch.device
    ) -> None:
        unit, self.shape, self.dtype = 1 / (math.sqrt(2) * blur), end.shape, dtype
        axes = zip(start.axes(device), end.axes(device), strict=True)
        self.axes = [(sources * unit, targets * unit) for sources, targets in axes]

    def __call__(self, logs: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The log of the kernel times ``exp(logs)``, and the means of values ``(k, *shape)``.

        Both may have an axis of rows before the lattice's. The sweeps take it last, and so leave
        it first again.
        """
        values = logs.new_empty(0, *logs.shape) if values is None else values
        rows = logs.shape[: logs.dim() - len(self.axes)]
        if rows:
            logs, values = logs.movedim(0, -1), values.movedim(1, -1)
        for sources, targets in self.axes:
            logs = logs.reshape(len(sources), -1)
            values = values.reshape(len(values), *logs.shape)
            logs, values = sweep(logs, values, sources, targets, self.dtype)
        return logs.view(*rows, *self.shape), values.reshape(len(values), *rows, *self.shape)


class Coupling:
    """Plans ``a_i b_j exp(f_i + g_j - |x_i - y_j|^2 / (2 epsilon))`` whose target marginal is met.

    :meth:`fix` sets ``g``, on the reference's lattice. The other methods use that plan.
    """

    def __init__(self, target: Image, reference: Image, blur: float, dtype: torch.dtype) -> None:
        self.target, self.reference, self.blur, self.dtype = target, reference, blur, dtype
        options = blur, dtype, target.weights.device
        self.forth = Gaussian(reference.lattice, target.lattice, *options)
        self._back = Gaussian(target.lattice, reference.lattice, *options)
        self.log_a, self.log_b = logs_of(target.weights), logs_of(reference.weights)

    def fix(self, potential: Tensor) -> None:
        """Take ``g``, and find ``f``."""
        self._by_reference = self.log_b + potential
        self.by_target = self.log_a - self.forth(self._by_reference)[0]

    def balanced(self) -> Tensor:
        """Sinkhorn's next ``g``, which would meet the reference's marginal."""
        return -self._back(self.by_target)[0]

    def marginal(self) -> Tensor:
        """The mass that each reference point gets. Denormals, which are slow, become zero."""
        logs = self._back(self.by_target)[0].add_(self._by_reference)
        return torch.threshold_(logs.clamp_min_(-100).exp_(), 1e-40, 0)

    def at_targets(self, values: Tensor) -> Tensor:
        """The mean of the reference's values ``(k, *shape)`` over each target point's shares."""
        return self.forth(self._by_reference, values)[1]

    def at_reference(self, values: Tensor) -> Tensor:
        """The mean of the target's values ``(k, *shape)`` over each reference point's mass."""
        return self._back(self.by_target, values)[1]
