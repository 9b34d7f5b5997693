"""Rows that need the float64 launch's Newton steps, compression or outlier rule."""

import pytest
import torch

from experiments.accuracy import sweep
from experiments.accuracy.oracle import Inputs
from torch_lot import LOTEmbedding, Measures, references
from torch_lot.functional import lot_embedding

pytestmark = pytest.mark.slow


def assert_within_bounds(points, weights, reference, blur):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "interpreter"
    given = Inputs(points, weights, reference.points[0], reference.weights[0], torch.tensor(blur))
    errors = sweep.errors(given, torch.randn_like(reference.points[0]), device)
    assert {name: x for name, x in errors.items() if not x < sweep.BOUNDS[name]} == {}


def test_at_a_non_differentiable_point_the_gradient_is_the_mean_of_both_sides(device):
    x, y = torch.tensor([[[0.0], [10.0]]], device=device), torch.tensor([[0.0], [1.0]])
    weights = torch.ones(1, 2, device=device, requires_grad=True)
    maps = LOTEmbedding(y, backend="fused").to(device).transport(x, weights).maps.view(2)
    (3 * maps[0] + maps[1]).backward()
    # The first point's fraction rises by a quarter, which is half of a reference point's.
    assert weights.grad[0, 0].item() == pytest.approx((1 * -5 + 3 * -5) / 2, rel=1e-3)


@pytest.mark.parametrize("count", [11, 40])  # the sentinel fills several points, or part of one
def test_a_far_sentinel_leaves_the_others_the_gradients_of_a_nearer_one(device, count):
    x, grad_output, gradients = torch.randn(1, count, 2), torch.randn(1, 32).to(device), []
    for distance in (2e4, 1e15):
        x[0, 0] = torch.tensor([distance, 0.3 * distance])
        leaf = x.to(device, copy=True).requires_grad_()
        reference = references.gaussian(16).to(device)
        lot_embedding(leaf, reference, blur=0.1, backend="fused").backward(grad_output)
        gradients.append(leaf.grad[0, 1:])
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()


def test_outliers_on_both_sides_match_the_oracle():
    x, weights, y = torch.rand(14, 2) + 0.5, torch.rand(14) + 0.5, torch.rand(1, 12, 2) + 0.5
    x[0], y[0, 0], weights[0] = torch.tensor([2500.0, 200]), torch.tensor([-100.0, 1500]), 0.8
    assert_within_bounds(x, weights, Measures(y), 0.5)


def test_a_zero_weight_point_that_would_be_an_outlier_matches_the_oracle():
    x, weights = torch.randn(30, 2), torch.rand(30) + 0.5
    x[0], weights[0] = 400.0, 0
    assert_within_bounds(x, weights, references.gaussian(9), 0.3)


def test_a_stalled_ascent_is_finished_by_newton_steps(device, monkeypatch):
    from torch_lot.kernels.cuda import entropic

    x, reference = torch.randn(1, 30, 2), references.gaussian(9)
    expected = LOTEmbedding(reference, blur=0.05, backend="fused").to(device)(x.to(device))
    make_settings = entropic._make_pass_settings  # the ascent now gets 3 iterations
    monkeypatch.setattr(entropic, "_make_pass_settings", lambda x, _, n: make_settings(x, 3, n))
    result = LOTEmbedding(reference, blur=0.05, backend="fused").to(device).transport(x.to(device))
    assert result.iterations.item() > 3
    assert result.error.item() < 1e-5
    torch.testing.assert_close(result.maps.flatten(1) / 3, expected, atol=2e-3, rtol=0)


def test_a_lone_pixel_has_its_one_sided_derivative(device):
    image, grad_output = torch.zeros(1, 1, 3, 3), torch.randn(1, 10)
    image[0, 0, 1, 2] = 1
    layer = LOTEmbedding(references.gaussian(5), backend="fused").to(device)
    leaf = image.to(device).requires_grad_()
    layer(leaf).backward(grad_output.to(device))
    # Added mass goes to the reference point that lies furthest in its direction.
    offset = torch.tensor([-2 / 3, -4 / 3])
    nearest = (layer.reference_points[0].cpu() @ offset).argmax()
    expected = grad_output.view(5, 2)[nearest] @ offset * 5**0.5
    assert leaf.grad[0, 0, 0, 0].item() == pytest.approx(expected.item(), rel=1e-3)
