"""The cache of compiled kernels agrees with Triton's own lookup."""

import os

import pytest

from tests.oracles import run_python

pytest.importorskip("triton")

# A stand-in for each compiled kernel records its launches, so no driver is needed.
COMPARE_LOOKUPS = """
import itertools, torch, triton
from unittest.mock import MagicMock
from experiments.benchmarks.gpu.offline.resources import CompileOnlyDriver
from torch_lot import LOTPool
from torch_lot.kernels.cuda import launch
from torch_lot.ops.registry import FUSED_KERNELS

triton.runtime.driver.set_active(CompileOnlyDriver(90))
launches = []

def compile_stand_in(*args, **kwargs):
    kernel = MagicMock(spec=triton.compiler.CompiledKernel, function=0, packed_metadata=0)
    kernel.run = lambda *values: launches.append((kernel, values[:3], values[9:], "triton"))
    kernel.__getitem__ = lambda _, grid: lambda *x: launches.append((kernel, grid, x, "cached"))
    return kernel

def launch_both_ways(planned, arguments, specialization, launch_kernel=launch.launch_kernel):
    launch_kernel(planned, arguments, specialization)
    launch._run_with_lookup(planned, arguments, only_compiles=False)
    actual, expected = launches[-2:]
    assert actual[0] is expected[0] and actual[1] == expected[1]
    assert all(x is y for x, y in zip(actual[2], expected[2], strict=True))

triton.compiler.compile, launch.launch_kernel = compile_stand_in, launch_both_ways
FUSED_KERNELS["entropic", "cpu"] = FUSED_KERNELS["entropic", "cuda"]
cases = itertools.product((1, 3, 31, 32), (1, 33, 48, 64), (torch.float32, torch.float16), (0, 1))
for dim, count, dtype, offset in cases:
    pool, flat = LOTPool(dim, 9, backend="fused"), torch.zeros(2 * count * dim + 1, dtype=dtype)
    flat = flat[offset:][: 2 * count * dim].requires_grad_()
    for x in (flat.view(2, count, dim), flat.view(2, dim, count).mT):
        pool(x).sum().backward()
    pool(flat.view(-1, dim), torch.arange(2 * count) % 2, batch_size=2).sum().backward()
print("cached launches:", sum(each[3] == "cached" for each in launches))
"""


@pytest.mark.slow
def test_a_cached_launch_runs_the_kernel_and_arguments_that_triton_would():
    printed = run_python("-c", COMPARE_LOOKUPS, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert int(printed.partition("cached launches:")[2].split()[0]) > 100
