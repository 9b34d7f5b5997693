"""Expected values, from POT, and the measure of a map's error."""

import subprocess
import sys

import numpy as np
import ot
import torch


def support(measures, row=0):
    """One measure's points and weights in float64, without the weightless points."""
    one = measures[row].to("cpu", torch.float64).detach()
    present = one.weights[0] > 0
    return one.points[0, present].numpy(), one.weights[0, present].numpy()


def _unit(points, weights):
    centred = points - weights @ points
    return centred / (weights @ np.linalg.norm(centred, axis=1) or 1)


def pot_plan(target, reference, blur):
    """The converged plan ``(n, m)`` between two ``(points, weights)``, as the docs define it."""
    (x, a), (y, b) = target, reference
    cost = ot.dist(_unit(x, a), _unit(y, b)) / 2
    if blur == 0:
        return ot.emd(a, b, cost, numItermax=10**8)
    return ot.sinkhorn(a, b, cost, blur**2, "sinkhorn_log", numItermax=10**5, stopThr=1e-8)


def pot_maps(measures, reference, blur):
    maps = []
    for row in range(len(measures)):
        target = support(measures, row)
        plan = pot_plan(target, support(reference), blur)
        maps.append(plan.T @ target[0] / plan.sum(0)[:, None])
    return torch.tensor(np.stack(maps))


def pot_cost(first, second):
    """Exact squared W2 between two ``(points, weights)``."""
    cost = np.square(first[0][:, None] - second[0]).sum(2)
    return ot.emd2(first[1], second[1], cost, numItermax=10**8)


def map_error(maps, expected, measures, reference=None):
    """The worst L2(b) distance between maps ``(B, m, d)``, over the target's RMS radius."""
    measures = measures.to(torch.float64)
    x, a = measures.points, measures.weights[..., None]
    radii = (a * (x - (a * x).sum(1, keepdim=True)).square()).sum((1, 2)).sqrt()
    b = 1 / maps.shape[1] if reference is None else reference.weights[0].double()
    return (((maps - expected).square().sum(2) * b).sum(1).sqrt() / radii).max().item()


def run_python(*arguments, **options):
    """Run a fresh interpreter, which must succeed; return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def pot_unbalanced(measures, reference, reach, blur=0.1):
    """The converged features ``(B, m (d + 1))`` and plans, as the docs define them."""
    (y, b), features, plans = support(reference), [], []
    unit = b @ np.linalg.norm(y - b @ y, axis=1)
    for row in range(len(measures)):
        x, a = support(measures, row)
        cost, options = ot.dist(x / unit, y / unit) / 2, {"numItermax": 10**5, "stopThr": 1e-10}
        method = "sinkhorn" if reach <= 1 else "sinkhorn_translation_invariant"
        plan = ot.sinkhorn_unbalanced(a, b, cost, blur**2, reach**2, method, **options)
        mass = plan.sum(0)[:, None]
        own = np.hstack([plan.T @ x - mass * y, 2**0.5 * reach * unit * mass])
        features.append((own / b[:, None] ** 0.5).ravel())
        plans.append(plan)
    return torch.tensor(np.stack(features)), plans
