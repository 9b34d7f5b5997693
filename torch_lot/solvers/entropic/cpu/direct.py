"""The fused CPU kernel of entropic transport: whole batches, straight from their storage."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ....kernels.constants import FALLBACK_ERROR_FACTOR
from ....kernels.interface import Batch, Blur, Inputs, KernelSettings, SavedState, SolverOutput
from ...tiling.rows import get_buffer, plain, store_buffer
from ..adjoint import probe, weak_links_matter
from ..forward import ascent_budget
from ..gradients import polish_tol
from ..grids import placing
from ..laplacian import LARGEST_LINKED
from ..precision import widest
from .backend import most_stored, run
from .backward import Pull, pull_back_rows
from .forward import solve_rows
from .solving import Job

_COLD = np.empty((0, 1, 1, 1))


@lru_cache(maxsize=16)
def _probe(data: bytes, dtype: torch.dtype) -> ndarray:
    """For the reference whose weights have these bytes. Most calls repeat the last one's."""
    weights = torch.frombuffer(bytearray(data), dtype=dtype)[None]
    return probe(weights / weights.sum())[0].numpy()


@np.errstate(all="ignore")  # failed rows are undefined
def _accumulate(total: ndarray, part: ndarray) -> None:
    total += part


def supports_gradients(batch: Batch, needs_input_grad: Inputs[bool] | None) -> bool:
    """Test whether a :class:`Launcher` computes these gradients. None means the forward pass."""
    return needs_input_grad is None or not (
        needs_input_grad.reference_weights or batch.references.longest() > LARGEST_LINKED
    )


class Launcher(NamedTuple):
    """Runs a pair of Numba kernels that take a ``Job``, once for each reference."""

    forward: Any
    backward: Any
    max_radius_product: float
    extra_arguments: tuple[Any, ...] = ()  # they go between the job and the results

    def _make_jobs(
        self, batch: Batch, settings: KernelSettings, tol: float, max_iter: int, warm: ndarray
    ) -> list[Job]:
        references, dtype = batch.references, settings.dtype
        points, weights = plain(references.points, dtype), plain(references.weights, dtype)
        reference_count, size = weights.shape
        return [
            Job(
                points=points,
                weights=weights,
                warm=warm,
                number=index,
                epsilon=float(settings.blur) ** 2,
                tol=float(tol),
                max_iter=int(max_iter),
                most=most_stored(size, dtype),
                widest=float(self.max_radius_product),
                already=False,
            )
            for index in range(reference_count)
        ]

    def run_forward(self, batch: Batch, settings: KernelSettings, output: SolverOutput) -> None:
        """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
        values, status = output.values.numpy(), output.status.numpy()
        potentials = output.saved.reference.numpy()
        results = values, potentials, output.error.numpy(), output.iterations.numpy()
        max_iter = ascent_budget(settings, values.shape[2])
        for job in self._make_jobs(batch, settings, settings.tol, max_iter, _COLD):
            status[:, job.number] = run(
                self.forward, batch.targets, job, settings.dtype, *self.extra_arguments, results
            )

    def run_backward(
        self,
        batch: Batch,
        settings: KernelSettings,
        saved: SavedState,
        grad_output: Tensor,
        gradients: Inputs[Tensor | None],
    ) -> Tensor:
        """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
        dtype, (reference_count, size, dim) = settings.dtype, batch.references.points.shape
        points = get_buffer(gradients.points, dtype, dim)
        weights = get_buffer(gradients.weights, dtype)
        reference_points = get_buffer(gradients.reference_points, dtype, reference_count, size, dim)
        blur = get_buffer(gradients.blur, dtype, reference_count)
        needs_input_grad: Inputs[bool] = Inputs._make([x is not None for x in gradients])
        grad_values, potentials = plain(grad_output, dtype), plain(saved.reference, torch.float64)
        status, tol = np.empty(grad_values.shape[:2], np.int8), polish_tol(settings, dtype)
        for job in self._make_jobs(batch, settings, tol, settings.max_iter, potentials):
            probe_vector = _probe(job.weights[job.number].tobytes(), dtype)
            pull = Pull(
                slope=grad_values,
                gauge=(weak_links_matter(needs_input_grad), probe_vector),
                trust=FALLBACK_ERROR_FACTOR * settings.tol,
                points=np.empty_like(points) if job.number else points,
                weights=np.empty_like(weights) if job.number else weights,
                reference_points=reference_points,
                blur=blur,
            )
            status[:, job.number] = run(
                self.backward, batch.targets, job, dtype, *self.extra_arguments, pull[:]
            )
            if job.number:
                _accumulate(points, pull.points)
                _accumulate(weights, pull.weights)
        store_buffer(gradients.points, points)
        store_buffer(gradients.weights, weights)
        store_buffer(gradients.reference_points, reference_points)
        store_buffer(gradients.blur, blur)
        return torch.from_numpy(status)


@lru_cache(maxsize=16)
def _make_launcher(settings: KernelSettings) -> Launcher:
    return Launcher(solve_rows, pull_back_rows, widest(settings, settings.dtype))


def supports_batch(
    batch: Batch, settings: KernelSettings, needs_input_grad: Inputs[bool] | None = None
) -> bool:
    """Accept a batch unless the grid solver may be faster, or a gradient is not supported."""
    if placing.may_suit(batch, settings, backward=needs_input_grad is not None):
        return False
    return supports_gradients(batch, needs_input_grad)


def run_forward(batch: Batch, blur: Blur, settings: KernelSettings, output: SolverOutput) -> None:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    _make_launcher(settings).run_forward(batch, settings, output)


def run_backward(
    batch: Batch,
    blur: Blur,
    settings: KernelSettings,
    saved: SavedState,
    grad_output: Tensor,
    gradients: Inputs[Tensor | None],
) -> Tensor:
    """See :class:`~torch_lot.kernels.interface.FusedKernel`."""
    return _make_launcher(settings).run_backward(batch, settings, saved, grad_output, gradients)
