"""The compiled form of :func:`.solving.refine` for images, each on one thread."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ....measures.numerics import BITS
from ...jit.cache import compiled
from ...jit.elementary import exp2
from ...jit.lanes import (
    LANES,
    full,
    if_positive,
    largest,
    load,
    magnitude,
    maximum,
    numbered,
    store,
    total,
)
from ...jit.memory import Heap, blank, clear, runs
from ...jit.steps import separate_step, step
from ...jit.team import claims, together
from ...jit.threads import arrays, share
from ..cpu.climbing import bend, climb
from .kernel import Coupling
from .levels import DAMPING, Levels
from .pyramid import add_steps, descend, lay_out
from .sweeps import NOTHING
from .windows import Sweep, Tile, allocate_tile, like_for, sweep_tile

FAINT = 1e-18  # a pixel's mass below this is not worth a step
LOG_A, LOG_B, BY_REFERENCE, BY_TARGET, ANSWER, BETWEEN = range(6)  # the rows of `logs`
WEIGHT, STEP, RESIDUAL, TRIAL, CHANGE = range(5)  # of `state`
PLAIN, CHANGED, MASS = range(3)  # of `fields`


class Job(NamedTuple):
    """What is asked of the kernel, and what it fills in."""

    log_a: ndarray  # (rows, n)
    log_b: ndarray  # (rows, m)
    potentials: ndarray  # (rows, m)
    errors: ndarray
    iterations: ndarray
    target: tuple[ndarray, ndarray]  # the places along each axis
    reference: tuple[ndarray, ndarray]
    halved: ndarray  # (levels, 2)
    gains: ndarray  # (levels,)
    like: ndarray


class Terrain(NamedTuple):
    """One thread's memory. Its vectors are padded to whole lanes."""

    job: Job
    tile: Tile
    logs: ndarray  # in float64
    state: ndarray
    fields: ndarray  # on all the grids
    places: ndarray  # of those grids
    line: ndarray
    nothing: ndarray  # no values


@separate_step
def _answer(terrain: Terrain, row: int, sources: Any, targets: Any) -> None:
    """Apply the kernel to one row of the logs."""
    logs, none = terrain.logs, terrain.nothing
    for axis in range(2):
        size, count, lines = (
            len(sources[axis]),
            len(targets[axis]),
            len((sources[1], targets[0])[axis]),
        )
        given = logs[BETWEEN if axis else row, : size * lines].reshape((size, lines))
        out = logs[ANSWER if axis else BETWEEN, : lines * count].reshape((lines, count))
        sweep = Sweep(given, none, sources[axis], targets[axis], out, none, terrain.job.like)
        for start in range(0, lines, LANES):
            sweep_tile(sweep, terrain.tile, start)


@step
def _there_and_back(terrain: Terrain) -> None:
    """Meet the target's marginal; the answer is then minus Sinkhorn's next potential."""
    job, logs = terrain.job, terrain.logs
    _answer(terrain, BY_REFERENCE, job.reference, job.target)
    for i in range(0, job.log_a.shape[1], LANES):
        store(logs, (BY_TARGET, i), load(logs, (LOG_A, i)) - load(logs, (ANSWER, i)))
    _answer(terrain, BY_TARGET, job.target, job.reference)
    for j in range(job.log_b.shape[1], terrain.state.shape[1]):
        logs[ANSWER, j] = 0


@step
def _measure(terrain: Terrain, _: float, __: int) -> tuple[float, float, float]:
    logs, state = terrain.logs, terrain.state
    _there_and_back(terrain)
    error = chi_squared = slope = full(state, 0.0)
    for j in range(0, state.shape[1], LANES):
        marginal = exp2(
            full(state, (load(logs, (ANSWER, j)) + load(logs, (BY_REFERENCE, j))) * BITS)
        )
        weights = load(state, (WEIGHT, j))
        residual, mass = weights - marginal, (weights + marginal + FAINT) * 0.5
        store(state, (TRIAL, j), residual)
        store(terrain.fields, (MASS, j), mass)
        error += magnitude(residual)
        chi_squared += residual * residual / mass
        slope += residual * load(state, (STEP, j))
    return total(error), total(chi_squared), total(slope)


@step
def _length(terrain: Terrain) -> float:
    """Only differences between neighbours change the plan."""
    steps, (down, across) = terrain.state[STEP], terrain.job.reference
    size, width, most = len(down) * len(across), len(across), full(terrain.state, 0.0)
    for row in range(0, size, width):
        for j in range(row, row + width, LANES):
            here, room = load(steps, j), row + width - j - numbered(steps)
            most = maximum(most, if_positive(room - 1.0, magnitude(load(steps, j + 1) - here)))
            if row + width < size:
                most = maximum(most, if_positive(room, magnitude(load(steps, j + width) - here)))
    return largest(most)


@step
def _turn(terrain: Terrain, slope: float, first: bool) -> tuple[float, float]:
    job, state, fields, width = terrain.job, terrain.state, terrain.fields, terrain.state.shape[1]
    for j in range(0, width, LANES):
        residual, damped = load(state, (TRIAL, j)), load(state, (WEIGHT, j)) * DAMPING
        change = load(state, (RESIDUAL, j)) - residual + damped * load(state, (STEP, j))
        store(state, (RESIDUAL, j), residual)
        store(state, (CHANGE, j), change)
        store(fields, (PLAIN, j), residual)
        store(fields, (CHANGED, j), change)
    descend(fields, terrain.places, job.halved, terrain.line)
    for j in range(0, width, LANES):
        metric = 1 / load(fields, (MASS, j))
        store(fields, (PLAIN, j), load(fields, (PLAIN, j)) * metric)
        store(fields, (CHANGED, j), load(fields, (CHANGED, j)) * metric)
    add_steps(fields, terrain.places, job.halved, job.gains, terrain.line)
    along = across = mixed = rise = full(state, 0.0)
    for j in range(0, width, LANES):
        change, changed = load(state, (CHANGE, j)), load(fields, (CHANGED, j))
        along, across = along + change * load(state, (STEP, j)), across + changed * change
        mixed += changed * load(state, (RESIDUAL, j))
    gain, alpha, beta = bend(
        0.0 if first else total(along), total(across), total(mixed), slope, 1.0
    )
    for j in range(0, width, LANES):
        new = (load(fields, (PLAIN, j)) - load(fields, (CHANGED, j)) * alpha) * gain
        new += load(state, (STEP, j)) * beta
        store(state, (STEP, j), new)
        rise += new * load(state, (RESIDUAL, j))
    return total(rise), _length(terrain)


@step
def _move(terrain: Terrain, shrink: float, back: float) -> float:
    logs, state = terrain.logs, terrain.state
    for j in range(0, state.shape[1], LANES):
        last = load(state, (STEP, j))
        store(logs, (BY_REFERENCE, j), load(logs, (BY_REFERENCE, j)) + last * (shrink - back))
        store(state, (STEP, j), last * shrink)
    return 0.0


@step
def _solve_row(terrain: Terrain, row: int, aim: tuple[int, float, int]) -> None:
    job, logs, state, (feeds, goal, budget) = terrain.job, terrain.logs, terrain.state, aim
    size, width = job.log_b.shape[1], state.shape[1]
    clear(state)
    for i in range(job.log_a.shape[1]):
        logs[LOG_A, i] = job.log_a[row, i]
    for j in range(width):
        logs[LOG_B, j] = job.log_b[row, j] if j < size else NOTHING
        logs[BY_REFERENCE, j] = logs[LOG_B, j] + (job.potentials[row, j] if j < size else 0.0)
    for _ in range(feeds):
        _there_and_back(terrain)
        for j in range(0, width, LANES):
            store(logs, (BY_REFERENCE, j), load(logs, (LOG_B, j)) - load(logs, (ANSWER, j)))
    for j in range(0, width, LANES):
        store(state, (WEIGHT, j), exp2(load(logs, (LOG_B, j)) * BITS))
    job.errors[row], job.iterations[row] = climb(terrain, _measure, _turn, _move, 0.0, goal, budget)
    for j in range(size):  # a blank pixel gets Sinkhorn's answer
        own = logs[BY_REFERENCE, j] - logs[LOG_B, j]
        job.potentials[row, j] = own if logs[LOG_B, j] > NOTHING else -logs[ANSWER, j]


@step
def _task(heap: Heap, cursor: ndarray, given: Any, aim: tuple[int, float, int]) -> None:
    job = Job(*given)
    shape, kind = (len(job.reference[0]), len(job.reference[1])), job.like.dtype
    height, width = max(shape[0], len(job.target[0])), max(shape[1], len(job.target[1]))
    padded, side = (runs(shape[0] * shape[1], LANES) + 1) * LANES, max(height, width)
    places = blank(heap, np.intp, (len(job.halved) + 1, 3))
    terrain = Terrain(
        job=job,
        tile=allocate_tile(heap, job.like, 0, side, side),
        logs=blank(heap, np.float64, (6, (runs(height * width, LANES) + 1) * LANES)),
        state=blank(heap, kind, (5, padded)),
        fields=blank(
            heap, kind, (3, runs(lay_out(places, shape, padded, job.halved), LANES) * LANES)
        ),
        places=places,
        line=blank(heap, kind, (width + 3,)),
        nothing=blank(heap, np.float64, (0, 1, 1)),
    )
    clear(terrain.logs)
    for row in claims(cursor):
        _solve_row(terrain, row, aim)


@compiled
def _solve_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    return together(launcher, threads, _task, arguments)


def refine(
    coupling: Coupling, levels: Levels, potential: Tensor, aim: tuple[int, float, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The potentials, errors and iterations. The aim is the feeds, the goal and the budget."""
    rows, found = (
        potential.shape[:-2].numel(),
        potential.clone(memory_format=torch.contiguous_format),
    )
    errors, iterations = found.new_empty(rows), found.new_empty(rows, dtype=torch.int64)
    logs = (each.reshape(rows, -1) for each in (coupling.log_a, coupling.log_b, found))
    reference, target = (arrays(*side) for side in zip(*coupling.forth.axes, strict=True))
    halved = np.array([[x is not None for x in rise] for rise in levels.rises], bool).reshape(-1, 2)
    like = like_for(coupling.dtype, *target, *reference)
    job = (
        *arrays(*logs, errors, iterations),
        target,
        reference,
        halved,
        np.array(levels.gains),
        like,
    )
    share(_solve_rows, range(rows), 64 * found.numel() // rows, job, aim)
    return found, errors, iterations
