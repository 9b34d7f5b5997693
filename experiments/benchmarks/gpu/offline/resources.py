"""Compile the kernels for GPU architectures, and check that each one fits."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from experiments.benchmarks.gpu.pooling import SHAPES
from experiments.common import arguments, table
from torch_lot import LOTEmbedding, LOTPool, references
from torch_lot.kernels.cuda import launch
from torch_lot.kernels.cuda.tiling import Launch
from torch_lot.ops import execution
from torch_lot.ops.registry import FUSED_KERNELS

SHARED_MEMORY_LIMITS = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # bytes for each block
REGISTER_LIMIT = 65536  # for each block
IMAGE_SHAPE = (4096, 784, 2, 70)
# The benchmarks' shapes (B, N, d, m), and the largest tiles that they leave out.
ALL_SHAPES = [
    *SHAPES,
    IMAGE_SHAPE,
    (8, 4096, 256, 128),
    (64, 100, 256, 128),
    (8, 4096, 256, 16),
    (8, 4096, 256, 64),
    (64, 100, 1, 16),
]


class CompileOnlyDriver:
    """Stands in for the CUDA driver. Each architecture is a device, with its own kernel cache."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> int:
        """Return the key of Triton's in-memory cache."""
        return self.architecture

    def get_current_stream(self, device: int) -> int:
        """Return the default stream."""
        return 0

    def get_current_target(self) -> GPUTarget:
        """Return the architecture to compile for."""
        return GPUTarget("cuda", self.architecture, 32)


def record_launches(shape: tuple[int, ...]) -> list[tuple[Launch, dict[str, Any]]]:
    """Return the launches of one training step with their arguments, without running them."""
    batch_size, point_count, dim, size = shape
    if shape == IMAGE_SHAPE:
        module, x = (
            LOTEmbedding(references.gaussian(size), backend="fused"),
            torch.empty(batch_size, 1, 28, 28),
        )
    else:
        module, x = LOTPool(dim, size, backend="fused"), torch.empty(batch_size, point_count, dim)
    launches = []
    with (
        patch.dict(FUSED_KERNELS, {("entropic", "cpu"): FUSED_KERNELS["entropic", "cuda"]}),
        patch.object(launch, "launch_kernel", lambda *call: launches.append(call[:2])),
        patch.object(execution, "is_capturing_graph", lambda: True),  # no status is read
    ):
        module(x.requires_grad_()).sum().backward()
    return launches


def read_resource_usage(cubin: bytes) -> tuple[int, int]:
    """Return a compiled kernel's registers and stack bytes for each thread."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return int(usage["REG"]), int(usage["STACK"])


def check_shape(shape: tuple[int, ...], architecture: int, seen: set[str]) -> Iterator[list[Any]]:
    """Yield a table row for each compiled kernel whose hash is not yet in ``seen``."""
    triton.runtime.driver.set_active(CompileOnlyDriver(architecture))
    for planned, launch_arguments in record_launches(shape):
        kernel = launch.compile_kernel(planned, launch_arguments)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            registers, spilled_bytes = read_resource_usage(kernel.asm["cubin"])
            fits = kernel.metadata.shared <= SHARED_MEMORY_LIMITS[architecture]
            fits &= registers * 32 * planned.warp_count <= REGISTER_LIMIT
            usage = registers, spilled_bytes, kernel.metadata.shared
            yield [shape, kernel.name, f"sm_{architecture}", *usage, "pass" if fits else "FAIL"]


def main(argv: Sequence[str] | None = None) -> bool:
    """Print the table, and return whether every kernel fits."""
    options = arguments(
        __doc__, argv, architectures=list(SHARED_MEMORY_LIMITS), shapes=list(range(len(ALL_SHAPES)))
    )
    results, seen = [], set[str]()

    def generate_rows() -> Iterator[list[Any]]:
        for architecture in options.architectures:
            for index in options.shapes:
                for row in check_shape(ALL_SHAPES[index], architecture, seen):
                    results.append(row[-1])
                    yield row

    print(f"\nTriton {triton.__version__}")
    usage = ["Registers", "Spilled bytes", "Shared memory bytes"]
    table(["(B, N, d, m)", "Kernel", "Architecture", *usage, "Result"], generate_rows())
    return set(results) == {"pass"}


if __name__ == "__main__":
    sys.exit(not main())
