"""The compiled forward pass: from a row as it is stored to its map, on one thread."""

from typing import Any

from numpy import ndarray

from ....kernels.constants import TINY
from ...jit.cache import compiled
from ...jit.lanes import LANES, load, store
from ...jit.memory import Heap, runs, tile_array
from ...jit.steps import step
from ...jit.team import claims, together
from ...tiling.rows import SUCCESS, Chunk
from ...tiling.tiled import scatter
from .gibbs import find_moments
from .solving import Desk, Job, Reference, desk_for, read_reference, solve_row
from .state import POTENTIAL


@step
def _write_map(desk: Desk, moments: ndarray, count: int, scale: float, out: ndarray) -> None:
    """A reference point that gets no mass goes to the centre."""
    find_moments(desk.work, runs(count, LANES), moments)
    centre = desk.target.centre
    for t in range(len(moments)):
        shares = 1 / (load(desk.work.sums, (t, 0, 0)) + TINY)
        for k in range(centre.shape[1]):
            mean = load(moments, (t, k, 0)) * shares
            store(moments, (t, k, 0), mean * scale + centre[1, k] + centre[0, k])
        scatter(moments[t], desk.reference.places, t, len(out), out)


@step
def _map_row(
    desk: Desk, moments: ndarray, job: Job, reference: Reference, chunk: Chunk, row: int, out: Any
) -> int:
    """Return the outcome."""
    (maps, potentials, errors, iterations), number = out, max(job.number, 0)
    outcome, count, target, error, spent = solve_row(desk, job, reference, chunk, row)
    if outcome == SUCCESS:
        _write_map(desk, moments, count, target.scale, maps[row, number])
        errors[row, number], iterations[row, number] = error, spent
        for j in range(potentials.shape[2] * potentials.shape[3]):
            potentials[row, number, j, 0] = desk.state[POTENTIAL, j]
    return outcome


@step
def _task(
    heap: Heap, cursor: ndarray, chunk: Chunk, outcomes: ndarray, asked: Any, out: Any
) -> None:
    job = Job(*asked)
    desk = desk_for(heap, job, chunk, cursor)
    moments = tile_array(heap, job.points.dtype, len(desk.work.sums), job.points.shape[2])
    reference = read_reference(desk, job, max(job.number, 0))
    for row in claims(cursor):
        if job.number < 0:
            reference = read_reference(desk, job, row)
        outcomes[row] = _map_row(desk, moments, job, reference, chunk, row, out)


@compiled
def solve_rows(launcher: int, threads: int, arguments: tuple[Any, ...]) -> bool:
    """For :func:`~torch_lot.solvers.tiling.rows.over_rows`, with a job and the results.

    Those are maps ``(B, R, m, d)``, potentials ``(B, R, m, 1 or 0)``, errors and iterations.
    """
    return together(launcher, threads, _task, arguments)
