"""Clocks, memory gauges and the error of a map."""

import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from torch_lot import Measures


def timed(function: Callable[[], Any], budget: float = 1.0) -> tuple[float, Any]:
    """The median seconds of a call, and its result.

    After a warm-up, calls repeat for ``budget`` seconds. A first call that takes over five budgets
    is the only one.
    """

    def once() -> tuple[float, Any]:
        start, result = time.perf_counter(), function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start, result

    first, result = once()
    times: list[float] = []
    while first < 5 * budget and sum(times) < budget:
        times.append(once()[0])
    return sorted(times)[len(times) // 2] if times else first, result


def raced(functions: Sequence[Callable[[], Any]], budget: float) -> list[float]:
    """Each one's median seconds. They take turns, so that the machine's moods fall on all alike."""
    turns = [[timed(each, budget / 5 / len(functions))[0] for each in functions] for _ in range(5)]
    return [median(times) for times in zip(*turns, strict=True)]


def peak_memory(function: Callable[[], Any]) -> float:
    """By how many MiB a call raises the process's resident memory at its peak. Linux only."""
    import ctypes

    def read(name: str) -> float:
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    function()
    return read("VmHWM") - before


def errors(maps: Tensor, expected: Tensor, data: Measures) -> Tensor:
    """Each map's RMS distance ``(B,)`` from the expected one, over the target's RMS radius."""
    radii = []
    for row in data[: len(expected)].to("cpu", torch.float64):
        x, a = row.points[0], row.weights[0]
        radii.append((a @ (x - a @ x).square().sum(1)).sqrt())
    gaps = maps[: len(expected)].cpu() - expected.cpu()
    return gaps.square().sum(2).mean(1).sqrt() / torch.stack(radii)


def percent(values: Tensor | float) -> str:
    """The mean of some shares, as a percentage."""
    return f"{100 * torch.as_tensor(values).mean().item():.2f}%"


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    power = min(max(math.floor(math.log10(seconds) / 3), -2), 0)
    return f"{float(f'{seconds / 1000**power:.3g}'):g} {['s', 'ms', 'µs'][-power]}"
