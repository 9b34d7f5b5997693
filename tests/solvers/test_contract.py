"""What every back end must give, against POT run to convergence."""

import math
from functools import partial

import pytest
import torch

from tests.oracles import map_error, pot_maps, pot_plan, support
from torch_lot import ConvergenceWarning, LOTEmbedding, Measures, UnbalancedEmbedding, references
from torch_lot.solvers.entropic import geomloss, tiles
from torch_lot.solvers.entropic.cpu import backend as fused_cpu


def test_two_points_match_the_closed_form(entropic):
    reference, target = torch.tensor([[0.0], [1.0]]), torch.tensor([[[3.0], [7.0]]] * 2)
    maps = entropic.maps(target, reference=reference, blur=1.0)
    expected = torch.tensor([5 - 2 * math.tanh(1), 5 + 2 * math.tanh(1)])
    torch.testing.assert_close(maps[0, :, 0], expected)


@pytest.mark.parametrize(
    ("count", "size", "dim"), [(50, 20, 2), (7, 33, 2), (300, 12, 3), (40, 9, 32)]
)
def test_maps_match_pot(solver, count, size, dim):
    x = Measures(torch.randn(2, count, dim) * 3 + 5, torch.rand(2, count))
    reference = Measures(torch.randn(1, size, dim), torch.rand(1, size) + 0.2)
    expected = pot_maps(x, reference, 0 if solver.exact else 0.1)
    assert map_error(solver.maps(x, reference=reference), expected, x, reference) < 0.01


def test_digits_match_pot(solver, mnist):
    x, reference = Measures.from_images(mnist[0][:2]), references.gaussian(70)
    expected = pot_maps(x, reference, 0 if solver.exact else 0.1)
    assert map_error(solver.maps(mnist[0][:2], reference=reference), expected, x) < 0.005


def test_a_tight_tolerance_is_met_in_float64(entropic):
    x, reference = Measures(torch.randn(2, 30, 2, dtype=torch.float64)), references.gaussian(20)
    maps = entropic.maps(x, blur=0.3, tol=1e-10)
    assert maps.dtype == torch.float64
    assert map_error(maps, pot_maps(x, reference, 0.3), x) < 1e-6


def test_the_plan_its_error_and_its_cost_are_the_reported_ones(solver):
    clouds, reference = [torch.randn(30, 2) + 1, torch.randn(12, 2)], references.gaussian(20)
    result = solver.call(solver.layer().transport, clouds)
    assert result.plan.shape == (2, 1, 30, 20)
    assert result.converged.all()
    for row, cloud in enumerate(clouds):
        plan = result.plan[row, 0].cpu().double()
        expected = pot_plan(
            support(Measures(cloud[None])), support(reference), 0 if solver.exact else 0.1
        )
        assert (plan[: len(cloud)] - torch.tensor(expected)).abs().sum() < 0.02
        assert not plan[len(cloud) :].any()
        assert (plan.sum(0) - 1 / 20).abs().sum() == pytest.approx(
            result.error[row, 0].item(), abs=3e-5
        )
        cost = (expected * torch.cdist(cloud, reference.points[0]).square().numpy()).sum()
        assert result.cost[row, 0].item() == pytest.approx(cost, rel=3e-3)


def test_a_short_solve_warns_with_sample_error_and_remedy(entropic):
    with pytest.warns(ConvergenceWarning, match=r"Sample \d .*error of [\d.e-]+,.*Raise max_iter"):
        result = entropic.call(entropic.layer(max_iter=2).transport, torch.randn(2, 50, 2))
    assert not result.converged.any()
    assert (result.iterations <= 2).all()


@pytest.mark.parametrize("backend", ["fused", "geomloss"])
def test_a_problem_past_the_memory_budget_gets_the_same_answer(backend, monkeypatch):
    x = Measures.from_list([torch.randn(3000, 3), torch.randn(2000, 3), torch.randn(9, 3)])
    layer = LOTEmbedding(references.gaussian(30, 3), backend=backend)
    expected = layer.transport(x).maps[:, 0]
    monkeypatch.setattr(fused_cpu, "LARGEST_STORED", 2**14)
    monkeypatch.setattr(tiles, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(tiles, "tile_entries", lambda device: 2**13)
    assert map_error(layer.transport(x).maps[:, 0], expected, x) < 0.003


def test_keops_runs_and_matches_pot():
    """The one KeOps variant that the quick suite compiles."""
    x, reference = Measures(torch.randn(2, 50, 2)), references.gaussian(20)
    maps = LOTEmbedding(reference, backend="keops").transport(x).maps[:, 0]
    assert map_error(maps, pot_maps(x, reference, 0.1), x) < 0.005


@pytest.mark.parametrize("reach", [None, 1.0])
@pytest.mark.parametrize("backend", ["geomloss", pytest.param("keops", marks=pytest.mark.slow)])
def test_a_large_cloud_is_warmed_by_a_sample_or_by_clusters(backend, reach, monkeypatch):
    x, reference = torch.rand(2, 3000, 2) ** 2 * 4, references.gaussian(30)
    kind = LOTEmbedding if reach is None else partial(UnbalancedEmbedding, reach=reach)
    cold = kind(reference, backend=backend).transport(x)
    monkeypatch.setattr(geomloss, "MANY", 700)
    warm = kind(reference, backend=backend).transport(x)
    assert map_error(warm.maps[:, 0], cold.maps[:, 0], Measures(x)) < 0.005
    assert warm.iterations.sum() < cold.iterations.sum()
