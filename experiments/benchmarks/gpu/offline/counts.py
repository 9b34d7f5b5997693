"""Count a step's launches, tensor calls and synchronizations on the emulated device.

The kernels run in Triton's interpreter, and their results are compared with a float64 solve.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from experiments.accuracy.sweep import BOUNDS
from experiments.benchmarks.gpu.timing import create_step
from experiments.benchmarks.measure import percent
from experiments.common import table
from experiments.emulation.device import emulate_device
from experiments.emulation.interpreter import interpret_launches
from torch_lot import LOTEmbedding, LOTPool, references


class Counts(NamedTuple):
    """The work of one forward and backward step."""

    forward_launches: int
    backward_launches: int
    tensor_calls: int
    synchronizations: int


class Workload(NamedTuple):
    """A module with its input, and the synchronizations that its eager step may make."""

    name: str
    module: nn.Module
    x: Tensor
    kwargs: dict[str, Any]
    max_synchronizations: int = 0


MAX_LAUNCHES = 4  # in each pass
MAX_TENSOR_CALLS = 60


def list_workloads() -> list[Workload]:
    """Return small batches of every form of input. Counts do not depend on the batch's size."""
    pool, tokens, index = (
        LOTPool(32, 16, backend="fused"),
        torch.randn(2, 49, 32).relu(),
        torch.arange(98) % 2,
    )
    layer, images = (
        LOTEmbedding(references.gaussian(70), backend="fused"),
        (torch.rand(2, 1, 14, 14) - 0.6).relu(),
    )
    return [
        Workload("`LOTPool`, tokens", pool, tokens, {}),
        Workload("`LOTPool`, bfloat16", pool, tokens.bfloat16(), {}),
        Workload("`LOTPool`, masked", pool, tokens, {"mask": torch.rand(2, 49) > 0.3}),
        Workload("`LOTPool`, feature map", pool, torch.randn(2, 32, 7, 7), {}),
        Workload("`LOTPool`, index", pool, tokens.flatten(0, 1), {"index": index, "batch_size": 2}),
        Workload(
            "`LOTPool`, 3-D points", LOTPool(3, 16, backend="fused"), torch.randn(2, 100, 3), {}
        ),
        Workload("`LOTEmbedding`, images", layer, images, {}, max_synchronizations=2),
    ]


def count_step(
    workload: Workload, grad_output: Tensor, is_captured: bool
) -> tuple[Counts, dict[str, Tensor]]:
    """Run one step on the emulated device, and return its counts and its results."""
    with interpret_launches() as launches, emulate_device("cuda", uses_kernels=True) as device:
        kwargs = {
            k: v.to("cuda") if isinstance(v, Tensor) else v for k, v in workload.kwargs.items()
        }
        module, x = copy.deepcopy(workload.module).to("cuda"), workload.x.to("cuda")
        with torch.no_grad():  # also copies an image's grid to the device, as any first call does
            module(x, **kwargs)
        forward_launches = len(launches)
        step = create_step(module, x, grad_output.to("cuda"), **kwargs)
        device.call_count = device.synchronization_count = 0
        with ExitStack() as stack:
            for name in ("is_initialized", "is_current_stream_capturing") if is_captured else ():
                stack.enter_context(patch.object(torch.cuda, name, lambda: True))
            results = step()
        backward_launches = len(launches) - 2 * forward_launches
        counts = Counts(
            forward_launches, backward_launches, device.call_count, device.synchronization_count
        )
        return counts, {name: tensor.cpu() for name, tensor in results.items()}


def check_workload(workload: Workload) -> Iterator[tuple[list[Any], bool]]:
    """Yield a table row for the eager step and for the captured one, and whether each passed."""
    x = workload.x
    grad_output = torch.randn(2, workload.module.out_features).to(x.dtype)
    precise = copy.deepcopy(workload.module).double()
    precise.tol = 1e-9
    expected = create_step(precise, x.double(), grad_output.double(), **workload.kwargs)()
    for is_captured in (False, True):
        counts, results = count_step(workload, grad_output, is_captured)
        errors = {
            name: float((results[name] - value).norm() / value.norm())
            for name, value in expected.items()
        }
        map_error, gradient_errors = errors.pop("output"), torch.tensor(list(errors.values()))
        max_synchronizations = 0 if is_captured else workload.max_synchronizations
        limits = Counts(MAX_LAUNCHES, MAX_LAUNCHES, MAX_TENSOR_CALLS, max_synchronizations)
        is_passed = all(count <= limit for count, limit in zip(counts, limits, strict=True))
        is_passed &= min(counts.forward_launches, counts.backward_launches) > 0
        is_passed &= map_error <= BOUNDS["map"] and bool(gradient_errors.max() <= BOUNDS["points"])
        mode = "captured" if is_captured else "eager"
        cells = [workload.name, mode, *counts, percent(map_error), percent(gradient_errors.max())]
        yield [*cells, "pass" if is_passed else "FAIL"], is_passed


def main() -> bool:
    """Print the table, and return whether every row is within its limits."""
    torch.manual_seed(0)
    results = [row for workload in list_workloads() for row in check_workload(workload)]
    counts = [name.replace("_", " ").capitalize() for name in Counts._fields]
    header = ["Workload", "Mode", *counts, "Output error", "Worst gradient error", "Result"]
    table(header, [row for row, _ in results])
    return all(is_passed for _, is_passed in results)


if __name__ == "__main__":
    sys.exit(not main())
