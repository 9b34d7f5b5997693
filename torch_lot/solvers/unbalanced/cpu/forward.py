"""The compiled forward pass: from a row as it is stored to its values, on one thread."""

from typing import Any

import numpy as np
from numpy import ndarray

from ...entropic.cpu.gibbs import find_moments
from ...entropic.cpu.slack import TOTAL
from ...entropic.cpu.solving import Desk, Job, desk_for
from ...entropic.cpu.state import POTENTIAL, START
from ...jit.cache import compiled
from ...jit.lanes import LANES, if_positive, load, store
from ...jit.memory import Heap, runs, tile_array
from ...jit.steps import step
from ...jit.team import claims, together
from ...tiling.rows import SUCCESS, Chunk
from ...tiling.tiled import scatter
from .solving import Frame, frame_for, matched, plan_mass, solve_row


@step
def _write(desk: Desk, frame: Frame, moments: ndarray, mass: float, out: ndarray) -> None:
    """As :func:`..ascent.values_of`, from the moments."""
    dim, kappa = out.shape[1] - 1, np.sqrt(2 * frame.slack.rho)
    for t in range(len(moments)):
        sums = load(desk.work.sums, (t, 0, 0)) * frame.slack.numbers[TOTAL]
        sizes = matched(desk.state, t * LANES, mass) * frame.unit
        for k in range(dim):
            moves = load(moments, (t, k, 0)) / sums - load(desk.reference.points, (t, k, 0))
            store(moments, (t, k, 0), if_positive(sums * sizes, moves * sizes))
        store(moments, (t, dim, 0), sizes * kappa)
        scatter(moments[t], desk.reference.places, t, len(out), out)


@step
def _task(
    heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, asked: Any, lengths: Any, out: Any
) -> None:
    job, (values, potentials, errors, iterations) = Job(*asked), out
    desk = desk_for(heap, job, chunk, cursor)
    frame, number = frame_for(heap, desk, job, lengths), job.number
    moments = tile_array(heap, job.points.dtype, len(desk.work.sums), job.points.shape[2] + 1)
    for row in claims(cursor):
        outcomes[row], count, _, error, spent = solve_row(desk, job, frame, chunk, row)
        if outcomes[row] == SUCCESS:
            find_moments(desk.work, runs(count, LANES), moments)
            _write(desk, frame, moments, plan_mass(frame.slack, job.epsilon), values[row, number])
            errors[row, number], iterations[row, number] = error, spent
            for j in range(potentials.shape[2] * potentials.shape[3]):
                own = np.float64(desk.state[POTENTIAL, j])
                potentials[row, number, j, 0] = own - desk.state[START, j]


@compiled
def solve_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """As :func:`torch_lot.solvers.entropic.cpu.forward.solve_rows`, with the frame's lengths."""
    return together(launcher, threads, _task, arguments)
