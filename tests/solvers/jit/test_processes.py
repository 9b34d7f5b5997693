"""Workers, first use, missing tools, interruption and memory: each needs a process of its own."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.oracles import run_python
from torch_lot import LOTEmbedding, references
from torch_lot.solvers.entropic.cpu import backend as fused_cpu
from torch_lot.solvers.jit import threads

START = "import torch\nfrom torch_lot import *\n"
EMBED = START + "print(LOTEmbedding(references.gaussian(9))(torch.rand(3, 1, 8, 8)).shape)"

forking = pytest.mark.skipif(sys.platform != "linux", reason="needs a fork that is safe")


def test_importing_loads_nothing_heavy_and_prints_nothing():
    heavy = {
        "lightning",
        "torchvision",
        "sklearn",
        "matplotlib",
        "numba",
        "geomloss",
        "pykeops",
        "triton",
    }
    assert run_python("-c", f"import sys, torch_lot; assert not {heavy} & set(sys.modules)") == ""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=forking), "spawn"])
@pytest.mark.parametrize("blur", [0, 0.1])
def test_workers_agree_with_their_parent(method, blur, two_threads):
    layer, clouds = LOTEmbedding(references.gaussian(20), blur=blur), list(torch.randn(128, 300, 2))
    expected = layer(clouds)
    loader = DataLoader(
        clouds, 64, collate_fn=layer, num_workers=1, multiprocessing_context=method, timeout=120
    )
    assert torch.equal(torch.cat(list(loader)), expected)


def test_the_thread_pool_agrees_with_openmp_and_with_concurrent_callers(monkeypatch, two_threads):
    layer, x = LOTEmbedding(references.gaussian(20)), torch.randn(200, 100, 2)
    expected = layer(x)
    with ThreadPoolExecutor(3) as callers:
        assert all(torch.equal(each, expected) for each in callers.map(layer, [x] * 6))
    monkeypatch.setattr(threads, "_openmp", None)
    assert torch.equal(layer(x), expected)


def test_a_streamed_solve_does_not_depend_on_the_thread_count(monkeypatch):
    monkeypatch.setattr(fused_cpu, "LARGEST_STORED", 2**14)
    layer = LOTEmbedding(references.gaussian(20))
    x = torch.randn(1, 70_000, 2)
    before = torch.get_num_threads()
    results = [torch.set_num_threads(count) or layer(x) for count in (1, 3)]
    torch.set_num_threads(before)
    assert torch.equal(*results)


def test_without_a_compiler_auto_works_and_keops_says_what_to_install(tmp_path):
    program = (
        START
        + """
x, reference = torch.randn(1, 200_000, 2), references.gaussian(100)
assert LOTEmbedding(reference).transport(x).converged.all()
assert LOTEmbedding(reference, backend="geomloss").transport(x[:, :50]).converged.all()
try:
    LOTEmbedding(reference, backend="keops")(x[:, :50])
except RuntimeError as error:
    print(error)
"""
    )
    environment = os.environ | {
        "PATH": str(tmp_path),
        "CXX": "",
        "KEOPS_CACHE_FOLDER": str(tmp_path),
    }
    assert "install g++" in run_python("-c", program, env=environment)


@pytest.mark.slow
def test_two_processes_compile_at_once(tmp_path):
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "KEOPS_CACHE_FOLDER": str(tmp_path),
    }
    program = EMBED + "\nLOTEmbedding(references.gaussian(9), backend='keops')(torch.rand(3, 5, 2))"
    with ThreadPoolExecutor(2) as pool:
        printed = list(pool.map(lambda _: run_python("-c", program, env=environment), range(2)))
    assert printed == ["torch.Size([3, 18])\n"] * 2


@pytest.mark.slow
def test_an_install_with_nowhere_to_cache_works(tmp_path):
    """A file stands where the cache directory would be, which stops root too."""
    (tmp_path / "home").touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    environment.pop("NUMBA_CACHE_DIR", None)
    assert "[3, 18]" in run_python("-c", EMBED, env=environment)


@pytest.mark.parametrize("blur", [0, 0.1])
def test_ctrl_c_stops_a_batch_that_would_take_many_minutes(blur):
    program = (
        START
        + f"""
import os, signal, threading
torch.set_num_threads(2)
layer = LOTEmbedding(references.gaussian(256, 3), blur={blur})
cloud = torch.randn(1, 20_000, 3)
expected = layer(cloud)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    layer(Measures(cloud.expand(100_000, -1, -1), torch.ones(1, 1).expand(100_000, 20_000)))
except KeyboardInterrupt:
    print("stopped", torch.equal(layer(cloud), expected))
"""
    )
    assert "stopped True" in run_python("-c", program)


@pytest.mark.slow
def test_nothing_accumulates_over_ten_thousand_steps():
    program = (
        START
        + """
import gc, sys
layer = LOTEmbedding(references.gaussian(8), learnable=True)
for step in range(10_000):
    layer([torch.randn(5 + step % 50, 2), torch.randn(9, 2)]).sum().backward()
    if step in (999, 9999):
        gc.collect()
        print(sys.getallocatedblocks())
"""
    )
    early, late = map(int, run_python("-c", program).split())
    assert late - early < 1000


WITH_WIDE_LANES = """
import sys, pytest
from unittest.mock import patch
from numba.core.registry import cpu_target
cpu_target.target_context  # made for the real processor
with patch("numba.core.codegen.get_host_cpu_features", lambda: "+avx512f"):
    from torch_lot.solvers.jit.lanes import LANES
assert LANES == 32
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
def test_the_kernels_stay_in_bounds(tmp_path, wide):
    """Also with the lanes of AVX-512, which LLVM splits up on any processor."""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    own = "test_fused_kernels.py", "entropic/test_grids.py", "test_sliced.py", "test_unbalanced.py"
    others = "test_contract.py", "exact", "test_hostile_inputs.py", "test_properties.py"
    suites = [Path(__file__).parents[1] / x for x in (*own, *others * (not wide))]
    selection = ["-k", "not geomloss and not keops", "-q", "-p", "no:cacheprovider"]
    runner = ("-c", WITH_WIDE_LANES) if wide else ("-m", "pytest")
    assert " passed" in run_python(*runner, *suites, *selection, env=environment)


FORKED = """
import os, torch
from torch_lot import *

child = os.fork()
if child == 0:  # before any solve, and before torch has used a thread
    from torch_lot.solvers.jit import threads
    threads._openmp = 8  # not an address that could be called
    torch.set_num_threads(2)
    LOTEmbedding(references.gaussian(70))(torch.rand(40, 100, 2))
    os._exit(0 if threads._pool.cache_info().currsize else 4)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@forking
def test_a_forked_child_shares_work_on_the_pool_and_not_on_openmp():
    assert run_python("-c", FORKED) == "0\n"


def test_importing_allocates_nothing_large():
    program = """
import torch
empty, sizes = torch.empty, [0]
torch.empty = lambda *shape, **options: sizes.append((x := empty(*shape, **options)).nbytes) or x
import torch_lot
print(max(sizes))
"""
    assert int(run_python("-c", program)) < 2**20


KERNEL = """
from torch_lot.solvers.jit.cache import compiled
from steps import scaled

@compiled
def kernel(x):
    return scaled(x)

print(kernel(1), sum(kernel.stats.cache_hits.values()))
"""


def test_a_cached_kernel_is_not_used_once_a_constant_of_its_steps_changes(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    steps = "import numba\nfrom factor import FACTOR\n@numba.njit\ndef scaled(x): return FACTOR * x"
    (tmp_path / "steps.py").write_text(steps)
    printed = []
    for factor in (2, 2, 30):
        (tmp_path / "factor.py").write_text(f"FACTOR = {factor}")
        printed.append(run_python(tmp_path / "kernel.py"))
    assert printed == ["2 0\n", "2 1\n", "30 0\n"]


def test_a_generic_build_has_the_same_lanes_on_any_processor():
    program = """
import numba.core.codegen as codegen
codegen.get_host_cpu_features = lambda: "+avx512f"
from torch_lot.solvers.jit.lanes import LANES
print(LANES)
"""
    assert run_python("-c", program, env=os.environ | {"NUMBA_CPU_NAME": "generic"}) == "16\n"
