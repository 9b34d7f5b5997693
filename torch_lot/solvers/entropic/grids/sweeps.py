"""A Gaussian sum along one axis, in logarithms: in torch for any device, and compiled for the CPU.

For logs ``(m, lines)`` at ``sources`` it gives, at each of ``n`` targets,

    log sum_j exp(logs_j - (target - source_j)^2)

and the mean of any values ``(k, m, lines)`` under those terms. Results are ``(lines, n)`` and
``(k, lines, n)``: the axis goes last, so that a sweep along each axis brings them back in order.
"""

import torch
from torch import Tensor

from ...method import lazily
from ..tiles import tile_entries

NOTHING = -1e30  # the log of no mass. It is finite, so that differences of it are too.


def logs_of(weights: Tensor) -> Tensor:
    """Of float64 weights. The logarithm of zero would take many times longer than the others."""
    blank = weights.sign().neg_().add_(1)
    return (weights + blank).log_().add_(blank, alpha=NOTHING)


def in_torch(
    logs: Tensor, values: Tensor, sources: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """It forms every term, for a few lines at a time."""
    costs, sums, means = (sources[:, None] - targets).square(), [], []
    length = max(tile_entries(logs.device) // costs.numel(), 1)
    for own, carried in zip(logs.split(length, 1), values.split(length, 2), strict=True):
        scores = own.T[..., None] - costs
        top = scores.amax(1, keepdim=True)
        terms = scores.sub_(top).clamp_min_(-100).exp_()
        total = terms.sum(1, keepdim=True)
        sums.append((top + total.log())[:, 0])
        means.append((carried.permute(2, 0, 1) @ terms).div_(total).transpose(0, 1))
    return torch.cat(sums), torch.cat(means, 1)


def sweep(
    logs: Tensor, values: Tensor, sources: Tensor, targets: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """All are float64. ``dtype`` is the precision that each term needs."""
    if not logs.is_cpu:
        return in_torch(logs, values, sources, targets)
    return lazily(".windows", __package__).sweep(logs, values, sources, targets, dtype)
