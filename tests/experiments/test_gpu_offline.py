"""The offline checks of the CUDA kernels pass at small sizes, and fail when a limit is missed."""

import os

import pytest

from tests.oracles import run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# Every kernel of one stored and one packed shape, for the architecture with the least memory.
CHECK_RESOURCES = """
from experiments.benchmarks.gpu.offline import resources

assert resources.main(["--architectures", "86", "--shapes", "2", "9"])
resources.SHARED_MEMORY_LIMITS[86] = 1024
assert not resources.main(["--architectures", "86", "--shapes", "2"])
"""


def test_the_command_runs_the_interpreted_checks(mnist_root):
    options = "--offline --checks counts sweep fit --problems 3 --seed 4 --digits 50"
    printed = run_python("-m", "experiments.benchmarks.gpu", "--root", mnist_root, *options.split())
    assert printed.count("| pass |") == 14
    assert "Misses: 0." in printed
    assert "| 10 of 10 |" in printed


def test_a_missed_count_fails_the_check(interpreted_launches, monkeypatch, capsys):
    from experiments.benchmarks.gpu.offline import counts

    workloads = counts.list_workloads()[:1]
    monkeypatch.setattr(counts, "list_workloads", lambda: workloads)
    monkeypatch.setattr(counts, "MAX_LAUNCHES", 3)
    assert not counts.main()
    assert "| FAIL |" in capsys.readouterr().out


def test_the_kernels_compile_and_fit():
    printed = run_python("-c", CHECK_RESOURCES, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert "compute_vjp_in_float64 | sm_86" in printed
