"""The Sinkhorn divergence, on clouds and on grids."""

from functools import partial

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torch_lot import ConvergenceWarning, Measures, sinkhorn_divergence, wasserstein_distance
from torch_lot.solvers.divergence import method
from torch_lot.solvers.entropic.geomloss import library


def by_pot(first, second, blur):
    """From converged plans, with the entropy relative to the product of the marginals."""

    def cost(one, other):
        (x, a), (y, b) = (
            (m.points[0][m.weights[0] > 0], m.weights[0][m.weights[0] > 0]) for m in (one, other)
        )
        x, a, y, b = (each.detach().double().numpy() for each in (x, a, y, b))
        a, b, costs = a / a.sum(), b / b.sum(), ot.dist(x, y) / 2
        plan = ot.sinkhorn(a, b, costs, blur**2, numItermax=10**4, stopThr=1e-10, warn=False)
        return (plan * (costs + blur**2 * np.log(plan / np.outer(a, b) + 1e-300))).sum()

    rows = zip(first, second, strict=True)
    return torch.tensor(np.array([cost(x, y) - cost(x, x) / 2 - cost(y, y) / 2 for x, y in rows]))


def slopes(loss, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    value = loss(*leaves)
    return value.detach(), *torch.autograd.grad(value.sum(), leaves)


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("backend", ["auto", "geomloss"])
@pytest.mark.parametrize("dim", [1, 3])
def test_ragged_clouds_match_pot(backend, dim):
    first, second = (
        Measures.from_list(
            [torch.rand(n, dim) + shift for n in sizes], [torch.rand(n) for n in sizes]
        )
        for sizes, shift in (((30, 1, 9), 0), ((12, 7, 70), 0.3))
    )
    found = sinkhorn_divergence(first, second, blur=0.2, backend=backend)
    assert_close(found, by_pot(first, second, 0.2).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("grids", [((9, 8), (9, 8)), ((6, 11), (7, 7)), ((4, 5, 3), (4, 5, 3))])
def test_images_match_pot_on_the_grid_solver(grids, monkeypatch):
    monkeypatch.delattr(method, "Clouds")
    first, second = (torch.randn(2, 2, *grid).relu() for grid in grids)
    expected = by_pot(Measures.from_images(first), Measures.from_images(second), 0.25)
    assert_close(sinkhorn_divergence(first, second, blur=0.25), expected.float(), rtol=1e-3, atol=0)


def test_values_and_gradients_match_geomloss():
    given = (
        torch.rand(2, 20).softmax(1),
        torch.rand(2, 20, 2),
        torch.rand(2, 15).softmax(1),
        torch.rand(2, 15, 2),
    )
    theirs = library().SamplesLoss(blur=0.2, scaling=0.999, backend="tensorized")
    expected = slopes(
        lambda a, x, b, y: theirs(a / a.sum(1, True), x, b / b.sum(1, True), y), *given
    )
    found = slopes(
        lambda a, x, b, y: sinkhorn_divergence(Measures(x, a), Measures(y, b), blur=0.2), *given
    )
    assert max(map(gap, found, expected)) < 0.01


def test_gradients_are_those_of_finite_differences_in_both_modes():
    given = [
        each.double().requires_grad_()
        for n in (6, 4)
        for each in (torch.randn(2, n, 2), torch.rand(2, n))
    ]

    def loss(x, a, y, b):
        return sinkhorn_divergence(Measures(x, a), Measures(y, b), blur=0.7, tol=1e-9)

    assert torch.autograd.gradcheck(loss, given, check_forward_ad=True, fast_mode=True)
    (first,) = torch.autograd.grad(loss(*given).sum(), given[0], create_graph=True)
    with pytest.raises(RuntimeError, match="only first derivatives"):
        first.square().sum().backward()


@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_a_blank_pixels_gradient_is_that_of_adding_mass_to_it(backend):
    first, second = torch.randn(2, 2, 1, 6, 7).double().relu()

    def loss(x, y):
        return sinkhorn_divergence(x, y, blur=0.3, tol=1e-9, backend=backend)

    value, *found = slopes(loss, first, second)
    steps = 1e-7 * torch.rand(2, *first.shape).double()
    change = (loss(first + steps[0], second + steps[1]) - value).sum().item()
    assert (torch.stack(found) * steps).sum() == pytest.approx(change, rel=1e-4)


@given(st.integers(0, 10**6), st.sampled_from([0.03, 0.3, 3.0]), st.booleans())
def test_it_is_symmetric_not_negative_and_flat_at_zero(seed, blur, images):
    torch.manual_seed(seed)
    x, y = torch.rand(2, 2, 1, 7, 6) ** 4 if images else torch.randn(2, 2, 15, 2)

    def loss(x, y):
        return sinkhorn_divergence(x, y, blur=blur)

    assert_close(loss(x, y), loss(y, x), rtol=2e-3, atol=1e-6)
    assert (loss(x, x * (1 + 1e-4 * torch.randn_like(x))) >= 0).all()
    assert not any(each.any() for each in slopes(loss, x, x))


def test_it_tends_to_half_the_squared_distance():
    x, y = torch.randn(2, 3, 40, 2)
    expected = wasserstein_distance(x, y).square() / 2
    assert_close(sinkhorn_divergence(x, y, blur=0.002), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["digits", "specks", "clouds"])
def test_gradients_by_weights_are_right_across_weak_links(kind, mnist):
    """Nearly equal digits; far specks; clouds of one size, whose plan is nearly a matching."""
    x, y = torch.randn(2, 4, 60, 3)
    second = torch.rand(4, 1, 28, 28).sub(0.99).relu() if kind == "specks" else mnist[0][:4] / 255
    first = second.flip(0) if kind == "specks" else second * (1 + 0.01 * torch.randn(second.shape))

    def gradient(dtype, tol):
        def loss(mass):
            if kind == "clouds":
                return sinkhorn_divergence(Measures(x.to(dtype), mass), y, blur=0.3, tol=tol)
            return sinkhorn_divergence(mass, second, blur=2 / 28, tol=tol)

        return slopes(loss, (torch.ones(4, 60) if kind == "clouds" else first).to(dtype))[1]

    assert max(map(gap, gradient(torch.float32, 1e-3), gradient(torch.float64, 1e-6))) < 0.02


def test_padding_units_offsets_and_batch_mates_change_nothing():
    x, y = torch.randn(3, 30, 2), torch.randn(1, 20, 2)
    expected, slope = slopes(lambda x: sinkhorn_divergence(x, y, blur=0.2), x)
    padded, mask = (
        torch.cat([x, torch.full((3, 5, 2), torch.nan)], 1),
        (torch.arange(35) < 30).expand(3, -1),
    )
    found = slopes(lambda x: sinkhorn_divergence(Measures(x, mask=mask), y, blur=0.2), padded)
    assert gap(found[0], expected) < 1e-4
    assert gap(found[1], torch.nn.functional.pad(slope, (0, 0, 0, 5))) < 0.01
    for unit in (1e-15, 1e15):
        assert (
            gap(sinkhorn_divergence(x * unit, y * unit, blur=0.2 * unit) / unit**2, expected) < 1e-4
        )
    assert gap(sinkhorn_divergence(x.double() + 1e9, y.double() + 1e9, blur=0.2), expected) < 1e-4
    mixed = x * torch.tensor([1, 1e3, 1e-6]).view(3, 1, 1)
    assert gap(sinkhorn_divergence(mixed, y, blur=0.2)[0], expected[0]) < 1e-4
    assert sinkhorn_divergence(x[:0], y, blur=0.2).shape == (0,)


def test_it_compiles_and_runs_under_vmap_and_autocast():
    x, y = torch.rand(2, 3, 1, 5, 6)

    def loss(x, y):
        return sinkhorn_divergence(x, y, blur=0.4)

    expected = slopes(loss, x, y)
    assert_close(slopes(torch.compile(loss, fullgraph=True, backend="aot_eager"), x, y), expected)
    each = torch.func.vmap(torch.func.grad(lambda x, y: loss(x[None], y[None])[0]))(x, y)
    assert gap(each, expected[1]) < 1e-3
    with torch.autocast("cpu"):
        assert_close(slopes(loss, x, y), expected)


@pytest.mark.parametrize("shape", [(3, 1, 5, 5), (3, 9, 2)])
def test_bad_input_is_named(shape):
    x, y = torch.rand(2, *shape)
    with pytest.warns(ConvergenceWarning):
        sinkhorn_divergence(x, y, blur=0.02, max_iter=2)
    with pytest.raises(ValueError, match="positive number"):
        sinkhorn_divergence(x, y, blur=0)
    y[1].view(-1)[3] = torch.nan
    with pytest.raises(ValueError, match=r"second batch's sample 1 .*not finite"):
        sinkhorn_divergence(x, y, blur=0.3)
    with pytest.raises(ValueError, match="first batch's sample 0 is empty"):
        sinkhorn_divergence(torch.zeros(3, 1, 5, 5), x, blur=0.3)


def test_clouds_that_happen_to_be_grids_get_the_gradients_of_images():
    """Rows are grouped one way for the values, and another for the gradients."""
    images = torch.rand(2, 2, 1, 9, 9).double()
    images[1, 0, 0, 2:] = 0
    points = Measures.from_images(images[0]).points.contiguous()

    def as_clouds(x, y):
        return sinkhorn_divergence(
            Measures(points, x.flatten(1)), Measures(points, y.flatten(1)), blur=0.3
        )

    expected = slopes(lambda x, y: sinkhorn_divergence(x, y, blur=0.3), *images)
    assert max(map(gap, slopes(as_clouds, *images), expected)) < 0.01
    ragged = [[x[:81], x[:20]] for x in (points[0], points[0] + 0.5)]
    ragged[0][0].requires_grad_()
    sinkhorn_divergence(ragged[0], ragged[1], blur=0.3).sum().backward()
    assert_close(ragged[0][0].grad, torch.full((81, 2), -0.5 / 81).double())


def test_a_gradient_that_falls_short_warns():
    x, y = torch.rand(2, 1, 1, 12, 12) ** 8
    with pytest.warns(ConvergenceWarning, match="stopped at"):
        loss = sinkhorn_divergence(x.requires_grad_(), y, blur=0.05, max_iter=3)
    with pytest.warns(ConvergenceWarning, match="derivative"):
        loss.backward()


def test_a_huge_blur_leaves_the_distance_between_the_means():
    x, y, square = torch.randn(1, 40, 2), torch.rand(1, 50, 2), torch.zeros(1, 1, 28, 28)
    square[..., 4:12, 4:12] = 1
    assert (
        gap(sinkhorn_divergence(x, y, blur=1e4), (x.mean(1) - y.mean(1)).square().sum() / 2) < 1e-3
    )
    assert (
        gap(sinkhorn_divergence(square, square.roll(1, 3), blur=1e3), torch.tensor(2 / 28**2))
        < 1e-3
    )


@pytest.mark.parametrize("loss", [wasserstein_distance, partial(sinkhorn_divergence, blur=0.3)])
def test_one_picture_serves_a_batch_and_a_blank_channel_is_named(loss):
    x, y = torch.rand(4, 3, 5, 5), torch.rand(1, 3, 5, 5)
    assert_close(loss(x, y), loss(x, y.expand_as(x)))
    assert_close(loss(y, x), loss(y.expand_as(x), x))
    x[2, 1] = 0
    with pytest.raises(ValueError, match="sample 2, channel 1, is empty"):
        loss(x, y)
