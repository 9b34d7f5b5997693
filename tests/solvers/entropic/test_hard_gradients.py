"""Gradients at the defaults, in float32, where the solver's tolerance alone would not do."""

import warnings

import pytest
import torch

from experiments.accuracy import sweep
from experiments.accuracy.oracle import Inputs
from experiments.accuracy.problems import problem
from torch_lot import ConvergenceWarning, LOTEmbedding, Measures, references
from torch_lot.functional import lot_embedding
from torch_lot.solvers.entropic import laplacian, settling


def assert_within_bounds(points, reference, weights=None):
    weights = torch.ones(len(points)) if weights is None else weights
    blur = torch.tensor(LOTEmbedding(reference).blur)
    given = Inputs(points, weights, reference.points[0], reference.weights[0], blur)
    errors = sweep.errors(given, torch.randn_like(reference.points[0]))
    assert {name: x for name, x in errors.items() if not x < sweep.BOUNDS[name]} == {}
    return errors


def test_a_part_of_the_sweep_has_no_miss(capsys):
    assert sweep.main(["--problems", "40"]) == []
    assert "| all | 40 |" in capsys.readouterr().out


@pytest.mark.slow
def test_a_larger_part_of_the_sweep_has_no_miss():
    assert sweep.main(["--seed", "5000", "--problems", "150"]) == []


@pytest.mark.parametrize("count", [70, 140])
def test_clouds_that_split_into_equal_shares(count):
    found = [assert_within_bounds(x, references.gaussian(70)) for x in torch.randn(4, count, 2)]
    assert any("weights" in errors for errors in found)  # not all were kinks


@pytest.mark.parametrize("dim", [1, 2])
def test_light_reference_points_far_from_the_rest(dim):
    data = torch.empty(20, 500, dim).cauchy_()
    reference = references.kmeans(data, 70)
    for points in data[:3]:
        assert_within_bounds(points, reference)


def test_at_a_kink_the_gradient_is_the_mean_of_the_two_sides():
    """Two far pairs. Weight added to one end spills over, and weight taken away is drawn in."""
    x, y = torch.tensor([[[0.0], [10.0]]]), torch.tensor([[0.0], [1.0]])
    weights = torch.ones(1, 2, requires_grad=True)
    maps = LOTEmbedding(y).transport(x, weights).maps.view(2)
    (3 * maps[0] + maps[1]).backward()
    # The first point's share rises by a quarter, which is half of a reference point's.
    assert weights.grad[0, 0].item() == pytest.approx((1 * -5 + 3 * -5) / 2, rel=1e-3)


@pytest.mark.parametrize("far", [1e6, 1e9, 1e15])
@pytest.mark.parametrize("count", [15, 200])  # the sentinel fills several points, or part of one
def test_a_sentinel_leaves_the_others_the_gradients_that_a_nearer_one_does(count, far):
    x, slope, found = torch.randn(1, count, 2), torch.randn(1, 40), []
    for distance in (2e4, far):
        x[0, 0] = torch.tensor([distance, 0.3 * distance])
        leaf = x.clone().requires_grad_()
        lot_embedding(leaf, references.gaussian(20)).backward(slope)
        found.append(leaf.grad[0, 1:])
    assert (found[0] - found[1]).norm() < 0.02 * found[0].norm()


def test_gradcheck_with_outliers_on_both_sides():
    x, a, y = (torch.rand(shape).double() + 0.5 for shape in ((1, 14, 2), (1, 14), (12, 2)))
    x[0, 0], y[0], a[0, 0] = torch.tensor([2500.0, 200]), torch.tensor([-100.0, 1500]), 0.8

    def embed(x, a, y):
        return lot_embedding(x, y, a, blur=0.5, tol=1e-10)

    inputs = [each.requires_grad_() for each in (x, a, y)]
    assert torch.autograd.gradcheck(embed, inputs, eps=1e-4, atol=1e-3, check_forward_ad=True)


def test_a_stalled_ascent_is_finished_by_newton_steps():
    data = torch.randn(5, 172, 1)
    data[:, 0] = 1e6
    reference = Measures(data[1:2, :16], torch.tensor([[0.1] + [1.0] * 15]))
    exact = LOTEmbedding(reference, blur=0).transport(data).maps
    result = LOTEmbedding(reference).transport(data)
    assert result.converged.all()
    assert (result.maps - exact).abs().median() < 0.05


def test_a_lone_pixel_has_its_one_sided_derivative_by_the_others():
    image, slope = torch.zeros(1, 1, 3, 3).double(), torch.randn(10).double()
    image[0, 0, 1, 2] = 1
    nudged, layer = image.clone(), LOTEmbedding(references.gaussian(5), tol=1e-12)
    nudged[0, 0, 0, 0] = 1e-7
    expected = (layer(nudged) - layer(image)) @ slope / 1e-7
    (layer(image.requires_grad_()) @ slope).backward()
    assert image.grad[0, 0, 0, 0].item() == pytest.approx(expected.item(), rel=1e-3)


def point_gradient(x, **options):
    x = x.clone().requires_grad_()
    lot_embedding(x, references.gaussian(20), **options).sin().sum().backward()
    return x.grad


def test_a_backward_pass_recovers_from_a_short_solve():
    x = torch.randn(2, 50, 2)
    with pytest.warns(ConvergenceWarning, match="stopped at") as caught:
        features = lot_embedding(x.requires_grad_(), references.gaussian(20), max_iter=3)
    assert [each.filename for each in caught] == [__file__]
    features.sum(1).backward(torch.ones(2))
    precise = x.detach().double().requires_grad_()
    lot_embedding(precise, references.gaussian(20), tol=1e-10).sum().backward()
    assert (x.grad - precise.grad).norm() < 0.02 * precise.grad.norm()


@pytest.mark.parametrize("solver", ["cholesky", "conjugate gradients"])
def test_a_backward_pass_recovers_from_a_failed_linear_solve(solver, monkeypatch):
    x = torch.randn(2, 50, 2)
    expected = point_gradient(x)
    if solver == "cholesky":
        monkeypatch.setitem(laplacian.RIDGE, torch.float32, -10)
    else:
        monkeypatch.setitem(laplacian.LARGEST_FACTORED, torch.float32, 0)
        monkeypatch.setattr(laplacian, "PATIENCE", 0)
    assert (point_gradient(x, backend="geomloss") - expected).norm() < 0.02 * expected.norm()


def test_a_backward_pass_that_cannot_recover_warns_at_the_callers_line(monkeypatch):
    x = torch.randn(3, 20, 2)
    features = lot_embedding(x, references.gaussian(20), torch.ones(3, 20, requires_grad=True))
    monkeypatch.setattr(settling, "NEWTON_STEP_TOLERANCE", 0)
    monkeypatch.setattr(settling.settle, "__defaults__", (3,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        features.square().sum().backward()
    (warning,) = caught
    assert (warning.category, warning.filename) == (ConvergenceWarning, __file__)
    assert "has a derivative that did not converge" in str(warning.message)


@pytest.mark.slow
def test_rounded_scores_in_768_dimensions_at_a_small_blur_are_doubted():
    assert sweep.errors(*problem(469)[1:])["blur"] < 0.005


@pytest.fixture
def failing_first_row(monkeypatch):
    """Make the linear solve fail for row 0 of a chunk of three."""
    make_solver = laplacian.Laplacian.solver

    def make_failing_solver(self, damping=0):
        solve = make_solver(self, damping)

        def solve_with_failure(right_sides):
            solutions, has_failed = solve(right_sides)
            has_failed[0] |= len(has_failed) == 3 and isinstance(damping, torch.Tensor)
            return solutions, has_failed

        return solve_with_failure

    return lambda: monkeypatch.setattr(laplacian.Laplacian, "solver", make_failing_solver)


def test_a_failed_newton_step_affects_only_its_own_row(failing_first_row):
    x, weights = torch.randn(3, 20, 2), torch.ones(3, 20, requires_grad=True)
    loss = lot_embedding(x, references.gaussian(20), weights, backend="geomloss").square().sum()
    (expected,) = torch.autograd.grad(loss, weights, retain_graph=True)
    failing_first_row()
    with pytest.warns(ConvergenceWarning, match=r"Sample 0 .*\(1 of 3 "):
        (actual,) = torch.autograd.grad(loss, weights)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-3, atol=1e-5)


def test_a_failed_refinement_of_light_reference_points_is_reported(failing_first_row):
    weights = torch.tensor([[1e-3] + [1.0] * 7], requires_grad=True)
    failing_first_row()
    with pytest.warns(ConvergenceWarning, match="1 of 3 solves.*light reference points"):
        lot_embedding(torch.randn(3, 20, 2), Measures(torch.randn(1, 8, 2), weights))
