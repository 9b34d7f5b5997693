"""The compiled form of :mod:`.levels`, for one image."""

from typing import Any

from numpy import ndarray

from ...jit.steps import step, summing_step
from .levels import FLOOR


@step
def _coarser(height: int, width: int, halved: ndarray) -> tuple[int, int]:
    return height // 2 + 1 if halved[0] else height, width // 2 + 1 if halved[1] else width


@step
def _fall(fine: ndarray, coarse: ndarray, halved: ndarray, line: ndarray) -> None:
    """Sum under tents. The line has a zero at each end, and one more for an even width."""
    height, width = fine.shape
    line[0] = line[width + 1] = line[width + 2] = 0
    for row in range(len(coarse)):
        middle = 2 * row if halved[0] else row
        for j in range(width):
            line[1 + j] = fine[middle, j] if middle < height else 0
        for other in range(abs(middle - 1), min(middle + 2, height) * halved[0], 2):
            for j in range(width):
                line[1 + j] += fine[other, j] * line.dtype.type(0.5)
        for j in range(coarse.shape[1] if halved[1] else 0):
            coarse[row, j] = line[2 * j + 1] + (line[2 * j] + line[2 * j + 2]) * line.dtype.type(
                0.5
            )
        for j in range(0 if halved[1] else width):
            coarse[row, j] = line[1 + j]


@step
def _rise(coarse: ndarray, fine: ndarray, halved: ndarray, line: ndarray) -> None:
    """Interpolate, and add."""
    half, width = line.dtype.type(0.5), fine.shape[1]
    for row in range(len(fine)):
        above, below = (row // 2, (row + 1) // 2) if halved[0] else (row, row)
        for j in range(coarse.shape[1]):
            line[j] = (coarse[above, j] + coarse[below, j]) * half
        for j in range(width // 2 if halved[1] else 0):
            fine[row, 2 * j] += line[j]
            fine[row, 2 * j + 1] += (line[j] + line[j + 1]) * half
        if halved[1] and width % 2:
            fine[row, width - 1] += line[width // 2]
        for j in range(0 if halved[1] else width):
            fine[row, j] += line[j]


@summing_step
def _over_mass(first: ndarray, second: ndarray, mass: ndarray, gain: float) -> None:
    floor = mass.dtype.type(0)
    for j in range(len(mass)):
        floor += mass[j]
    floor, own = mass.dtype.type(floor * FLOOR / len(mass)), mass.dtype.type(gain)
    for j in range(len(mass)):
        first[j], second[j] = (
            first[j] * own / (mass[j] + floor),
            second[j] * own / (mass[j] + floor),
        )


@step
def _grids(fields: ndarray, places: ndarray, level: int) -> tuple[ndarray, ndarray]:
    """One field ``(cells,)`` on a grid, and on the next coarser one."""
    own, other = places[level], places[level + 1]
    fine = fields[own[0] : own[0] + own[1] * own[2]].reshape((own[1], own[2]))
    return fine, fields[other[0] : other[0] + other[1] * other[2]].reshape((other[1], other[2]))


@step
def lay_out(places: ndarray, shape: Any, start: int, halved: ndarray) -> int:
    """Fill in each grid's start, height and width; return where the last ends.

    The finest is first, and the coarser ones follow from ``start`` on.
    """
    places[0, 0], places[0, 1], places[0, 2] = 0, shape[0], shape[1]
    for level in range(len(halved)):
        height, width = _coarser(places[level, 1], places[level, 2], halved[level])
        places[level + 1, 0], places[level + 1, 1], places[level + 1, 2] = start, height, width
        start += height * width
    return start


@step
def descend(fields: ndarray, places: ndarray, halved: ndarray, line: ndarray) -> None:
    """Take two residuals and a mass, the rows of ``fields``, down to all the coarser grids."""
    for level in range(len(halved)):
        for field in range(3):
            fine, coarse = _grids(fields[field], places, level)
            _fall(fine, coarse, halved[level], line)


@step
def add_steps(
    fields: ndarray, places: ndarray, halved: ndarray, gains: ndarray, line: ndarray
) -> None:
    """Then add the coarse grids' steps to what the first two rows hold on the finest."""
    for level in range(len(halved), 0, -1):
        cells = slice(places[level, 0], places[level, 0] + places[level, 1] * places[level, 2])
        _over_mass(fields[0, cells], fields[1, cells], fields[2, cells], gains[level - 1])
    for level in range(len(halved) - 1, -1, -1):
        for field in range(2):
            fine, coarse = _grids(fields[field], places, level)
            _rise(coarse, fine, halved[level], line)
