"""The same maps from other libraries, written as a careful user would write them."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ot
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from torch_lot import Measures
from torch_lot.solvers.entropic.geomloss import library

Cloud = tuple[np.ndarray, np.ndarray]
_POOL, _LIBRARIES = ThreadPoolExecutor(torch.get_num_threads()), ThreadpoolController()


def arrays(data: Measures) -> list[Cloud]:
    """Each row's points with weight, and their weights, in float64. Peers get this for free."""
    points, weights, sizes = data.to("cpu").storage.packed(torch.float64)
    rows = zip(points.split(sizes.tolist()), weights.double().split(sizes.tolist()), strict=True)
    return [(x.numpy(), (a / a.sum()).numpy()) for x, a in rows]


def threaded(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Map over torch's number of threads, each taking a few long runs, with BLAS kept to one."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    length = max(len(items) // (8 * torch.get_num_threads()), 1)
    runs = [items[start : start + length] for start in range(0, len(items), length)]
    with _LIBRARIES.limit(limits=1, user_api="blas"):
        return [each for run in _POOL.map(lambda run: [*map(function, run)], runs) for each in run]


def pot_plan(first: Cloud, second: Cloud) -> tuple[np.ndarray, float]:
    """``ot.emd``'s plan and its cost."""
    cost = ot.dist(first[0], second[0])
    plan = ot.emd(first[1], second[1], cost, numItermax=10**9)
    return plan, np.vdot(plan, cost)


def pot_maps(clouds: list[Cloud], reference: Cloud) -> Tensor:
    """Exact maps from ``ot.emd``, on a thread pool."""
    y, b = reference

    def solve(cloud: Cloud) -> np.ndarray:
        x, a = cloud
        return ot.emd(a, b, ot.dist(x, y), numItermax=10**9).T @ x / b[:, None]

    return torch.from_numpy(np.stack(threaded(solve, clouds)))


def pot_line_maps(clouds: list[Cloud], reference: Cloud) -> Tensor:
    """Exact maps from a loop over ``ot.emd_1d``, which holds the GIL."""
    y, b = reference
    maps = [ot.emd_1d(x[:, 0], y[:, 0], a, b, dense=False).T @ x / b[:, None] for x, a in clouds]
    return torch.from_numpy(np.stack(maps))


def unit(points: Tensor, weights: Tensor) -> Tensor:
    """Points ``(B, n, d)`` in the frame that makes a blur mean what it does in torch_lot."""
    centred = points - weights[:, None] @ points
    return centred / (weights[:, None] @ centred.norm(dim=2, keepdim=True))


def pot_sinkhorn_maps(clouds: list[Cloud], reference: Cloud, blur: float = 0.1) -> Tensor:
    """Entropic maps from ``ot.sinkhorn`` in float64, on a thread pool, to an L1 error near 1e-3."""

    def framed(cloud: Cloud) -> np.ndarray:
        centred = cloud[0] - cloud[1] @ cloud[0]
        return centred / (cloud[1] @ np.linalg.norm(centred, axis=1))

    y, b = framed(reference), reference[1]

    def solve(cloud: Cloud) -> np.ndarray:
        cost = ot.dist(framed(cloud), y) / 2
        cost -= cost.min(1, keepdims=True)  # or far points underflow
        plan = ot.sinkhorn(
            cloud[1], b, cost, blur**2, numItermax=10**5, stopThr=1e-3 / len(b) ** 0.5
        )
        return plan.T @ cloud[0] / plan.sum(0)[:, None]

    return torch.from_numpy(np.stack(threaded(solve, clouds)))


def geomloss_maps(x: Tensor, a: Tensor, reference: Measures, **options: Any) -> Tensor:
    """Maps from GeomLoss's potentials alone, for padded clouds ``(B, n, d)`` and weights."""
    b = reference.weights.expand(len(x), -1).contiguous()
    source, y = unit(x, a), unit(reference.points.expand(len(x), -1, -1), b)
    loss = library().SamplesLoss("sinkhorn", blur=0.1, debias=False, potentials=True, **options)
    with torch.no_grad():
        inputs = a, source, b, y
        dual = loss(*(each[0] if len(x) == 1 else each for each in inputs))[1].view_as(b)
    logits = (dual - y.square().sum(2) / 2) / 0.1**2 + b.log()
    moments = mass = 0
    for near, points, weights in zip(
        *(each.split(4096, 1) for each in (source, x, a)), strict=True
    ):
        plan = torch.baddbmm(logits[:, None], near, y.mT / 0.1**2).softmax(2) * weights[..., None]
        moments, mass = moments + plan.mT @ points, mass + plan.sum(1)[..., None]
    return moments / mass


def unrolled_maps(x: Tensor, y: Tensor, a: Tensor | None = None, iterations: int = 100) -> Tensor:
    """Maps ``(B, m, d)`` from log-domain Sinkhorn iterations that autograd can go back through."""
    a = torch.full_like(x[..., 0], 1 / x.shape[1]) if a is None else a
    b = torch.full_like(y[None, :, 0], 1 / len(y))
    source, fixed = unit(x, a), unit(y[None], b)  # cdist has no forward mode or second derivative
    squares = source.square().sum(2, keepdim=True) + fixed.square().sum(2)[:, None]
    scores = (source @ fixed.mT - squares / 2) / 0.1**2
    g = torch.zeros_like(b)
    for _ in range(iterations):
        f = a.log() - (scores + g[:, None]).logsumexp(2)
        g = b.log() - (scores + f[..., None]).logsumexp(1)
    return (scores + f[..., None] + g[:, None]).exp().mT @ x / b[..., None]
