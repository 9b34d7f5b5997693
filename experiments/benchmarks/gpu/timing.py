"""Eager and CUDA graph timing of forward and backward steps."""

import copy
import gc
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

ROUND_COUNT = 5
WARMUP_CALL_COUNT = 3

Step = Callable[[], dict[str, Tensor]]


def create_step(module: nn.Module, x: Tensor, cotangent: Tensor | None, **kwargs: Any) -> Step:
    """Create a function that evaluates ``module(x, **kwargs)`` and its VJP with ``cotangent``.

    The step returns detached tensors: ``"output"``, then, unless ``cotangent`` is None, the
    gradients under ``"input"`` and under each parameter's name.

    It owns a copy of ``module`` and a new leaf for ``x``. Two steps therefore share no
    ``AccumulateGrad`` node, which would bind a captured backward pass to the default stream.
    """
    module, x = copy.deepcopy(module), x.detach()
    if cotangent is None:
        module.requires_grad_(False)
        return lambda: {"output": module(x, **kwargs)}
    leaves = {"input": x.requires_grad_(), **dict(module.named_parameters())}
    inputs = list(leaves.values())

    def run_step() -> dict[str, Tensor]:
        output = module(x, **kwargs)
        gradients = torch.autograd.grad(output, inputs, cotangent)
        return dict(zip(leaves, gradients, strict=True), output=output.detach())

    return run_step


def synchronize_device(device: torch.device) -> None:
    """Block until all work queued on ``device`` has finished."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(function: Callable[[], Any], call_count: int, device: torch.device) -> float:
    """Return the mean wall time of ``call_count`` calls between two synchronizations."""
    synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize_device(device)
    return (time.perf_counter() - start) / call_count


def time_interleaved(
    functions: Mapping[str, Callable[[], Any]], budget: float, device: torch.device
) -> dict[str, float]:
    """Return each function's seconds per call: the median of ``ROUND_COUNT`` interleaved rounds.

    Each function runs for about ``budget`` seconds in total, and must already be compiled.
    """
    call_counts = {}
    for name, function in functions.items():
        estimate = time_calls(function, WARMUP_CALL_COUNT, device)
        call_counts[name] = max(round(budget / ROUND_COUNT / estimate), 1)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            samples[name].append(time_calls(function, call_counts[name], device))
    return {name: median(seconds) for name, seconds in samples.items()}


@dataclass
class CapturedStep:
    """A CUDA graph, the tensors that its replay writes, and the step that owns its inputs."""

    graph: torch.cuda.CUDAGraph
    outputs: dict[str, Tensor]
    step: Step


@cache
def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the side stream for all captures. cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


def capture_step(step: Step, device: torch.device) -> CapturedStep:
    """Warm ``step`` up on a side stream and capture it. It must not have run on another stream.

    Raises:
        RuntimeError: If ``step`` synchronizes with the host during the capture.
    """
    stream, graph = get_capture_stream(device), torch.cuda.CUDAGraph()
    synchronize_device(device)
    # This context also restores the current stream if torch.cuda.graph fails to end the capture.
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_CALL_COUNT):
            step()
        with torch.cuda.graph(graph, stream=stream):
            # An invalidated capture can break later ones. In this mode torch raises before the
            # synchronizing CUDA call, so the capture stays valid and ends normally.
            torch.cuda.set_sync_debug_mode("error")
            gc.disable()  # destroying an earlier graph would also invalidate the capture
            try:
                outputs = step()
            finally:
                gc.enable()
                torch.cuda.set_sync_debug_mode("default")
    synchronize_device(device)
    return CapturedStep(graph, outputs, step)


def describe_exception(error: Exception) -> str:
    """Format the type, first line and source location of ``error`` for a Markdown table cell."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).strip().partition("\n")[0][:140].replace("|", "/")
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


@dataclass
class Measurement:
    """A step's results, keyed by mode: ``"eager"`` or ``"captured"``."""

    seconds: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def measure_steps(
    factories: Mapping[str, Callable[[], Step]], budget: float, device: torch.device
) -> dict[str, Measurement]:
    """Time a new step from each factory eagerly and, on CUDA, another as a graph replay.

    An exception in a step's first call or capture is recorded, and the other steps are timed.
    """
    results = {name: Measurement() for name in factories}
    steps: dict[str, Step] = {}
    for name, factory in factories.items():
        try:
            step = factory()
            results[name].outputs["eager"] = step()
            steps[name] = step
        except Exception as error:
            results[name].failures["eager"] = describe_exception(error)
    for name, seconds in time_interleaved(steps, budget, device).items():
        results[name].seconds["eager"] = seconds
    if device.type != "cuda":
        return results
    captures: dict[str, CapturedStep] = {}
    for name in steps:
        try:
            captures[name] = capture_step(factories[name](), device)
        except Exception as error:
            results[name].failures["captured"] = describe_exception(error)
    replays = {name: capture.graph.replay for name, capture in captures.items()}
    for name, seconds in time_interleaved(replays, budget, device).items():
        results[name].seconds["captured"] = seconds
        outputs = captures[name].outputs
        results[name].outputs["captured"] = {key: value.clone() for key, value in outputs.items()}
    synchronize_device(device)  # the copies finish before the graphs release their memory pools
    return results
