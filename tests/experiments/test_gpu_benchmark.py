"""The GPU benchmark, at small sizes on the CPU."""

import math
import os
import re
import sys

import pytest
import torch

from experiments.benchmarks.gpu import pooling, search
from experiments.benchmarks.gpu.peers import Peer
from experiments.benchmarks.gpu.timing import measure_steps
from experiments.pooling.models import Attention


@pytest.fixture
def run_benchmark(run, capsys, monkeypatch):
    """Run the benchmark on the CPU, and return the cells of its table rows."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run_and_parse(options):
        run("benchmarks.gpu.__main__", f"--device cpu --budget 0.001 {options}")
        printed = capsys.readouterr().out
        assert not re.search(r"\bnan\b", printed)
        return [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("|")]

    return run_and_parse


@pytest.mark.slow
def test_pooling_reports_ratios_and_errors_for_every_input_kind(run_benchmark):
    rows = run_benchmark("--parts pooling --shapes 0 --max-set-count 3 --oracle-set-count 2")
    measured = [row for row in rows if "%" in row[-1]]
    assert len(measured) == 1 + len(pooling.HELD_OUT_WORKLOADS)
    for row in measured:
        assert float(row[3]) > 0
        assert all(float(error.removesuffix("%")) < 2 for error in row[-1].split(" / "))
    assert sum(row[0] == "Geometric mean" for row in rows) == 2


@pytest.mark.slow
def test_images_compares_installed_peers_and_reports_missing_ones(run_benchmark, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    rows = run_benchmark("--parts images --batch-sizes 1 3 --oracle-image-count 2")
    rows_by_name = {row[0]: row for row in rows}
    assert rows_by_name["3"][1] == "with pixel gradients, float32"
    assert rows_by_name["ott-jax lse, float32, momentum 1"][1].startswith("ModuleNotFoundError")
    for name in ("GeomLoss tensorized, float32", "POT log_sinkhorn, float32"):
        assert float(rows_by_name[name][3].partition("%")[0]) < 5


def test_unknown_part_is_rejected(run_benchmark):
    with pytest.raises(SystemExit, match=r"--parts must be among .* got \['volumes'\]"):
        run_benchmark("--parts volumes")


def test_scatter_attention_equals_dense_attention():
    workload = pooling.create_graphs(4, 9, 6, 3)
    scatter, dense = pooling.ScatterAttention(6, 3), Attention(6, 3)
    dense.load_state_dict(scatter.state_dict())
    expected = dense(workload.x, workload.kwargs["index"])
    torch.testing.assert_close(scatter(workload.x, **workload.kwargs), expected)


def test_failing_step_does_not_prevent_timing_the_others():
    def raise_error():
        raise RuntimeError("unsupported shape")

    factories = {"failing": lambda: raise_error, "working": lambda: dict}
    results = measure_steps(factories, 0.001, torch.device("cpu"))
    assert results["failing"].failures["eager"].startswith("RuntimeError: unsupported shape")
    assert results["working"].seconds["eager"] > 0


@pytest.mark.parametrize(
    ("evaluate_error", "expected_count"),
    [
        pytest.param(lambda count: 1 / count, 100, id="reaches the target"),
        pytest.param(lambda count: 1 + 1 / count, 256, id="stops at max_iterations"),
        pytest.param(lambda count: 1 / count if count < 40 else math.nan, 32, id="overflows"),
    ],
)
def test_search_prefers_the_fastest_sufficient_count(evaluate_error, expected_count):
    assert search.search_iteration_counts(evaluate_error, 0.01, 256, 60)[0] == expected_count


def test_peer_with_only_non_finite_results_is_discarded():
    peer = Peer("pot", "overflowing", lambda problem: lambda count: math.nan, True)
    limits = {"search_row_count": 1, "target_error": 0.01, "max_iterations": 64, "timeout": 60}
    assert search.measure_peer(peer, None, float, **limits) is None
