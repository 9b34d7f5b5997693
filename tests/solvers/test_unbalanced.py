"""Unbalanced transport on each back end, against POT and against finite differences."""

import pytest
import torch
from torch.testing import assert_close

from tests.oracles import pot_unbalanced
from tests.solvers.test_hostile_inputs import EMPTIES
from torch_lot import ConvergenceWarning, Measures, UnbalancedEmbedding, references
from torch_lot.functional import unbalanced_embedding
from torch_lot.solvers.entropic import tiles
from torch_lot.solvers.unbalanced import adjoint, ascent


@pytest.fixture(params=["fused", "geomloss", pytest.param("keops", marks=pytest.mark.slow)])
def backend(request):
    return request.param


@pytest.fixture
def reference():
    return Measures(torch.randn(1, 12, 2) * 2 + 3, torch.rand(1, 12) + 0.3)


@pytest.fixture
def x():
    return torch.randn(2, 40, 2) * 1.5 + 3.5


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def gradients(function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    features = function(*leaves)
    slope = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    return features.detach(), *torch.autograd.grad(features, leaves, slope.to(features.dtype))


@pytest.mark.parametrize("reach", [0.1, 1, 4])
def test_features_are_those_of_pots_plan(backend, reference, x, reach):
    measures = Measures(x, torch.rand(2, 40))
    expected = pot_unbalanced(measures, reference, reach)[0]
    found = UnbalancedEmbedding(reference, reach=reach, blur=0.1, backend=backend)(measures)
    for part in (slice(2), 2):
        assert gap(*(each.view(2, 12, 3)[..., part] for each in (found, expected))) < 0.005


def test_digits_match_pot_in_few_iterations(mnist):
    images = mnist[0][:4]
    layer = UnbalancedEmbedding(references.barycenter(mnist[0][:64], 70))
    expected = pot_unbalanced(Measures.from_images(images), layer.reference, 1, layer.blur)[0]
    assert gap(layer(images), expected) < 0.002
    assert layer.transport(images).iterations.max() < 60


@pytest.mark.parametrize("reach", [0.1, 1, 100])
@pytest.mark.parametrize("far", [1e4, 1e30])
def test_far_mass_falls_away(backend, reference, x, reach, far):
    """What is left has half of the mass, and a plan's mass goes as about the root of that."""
    layer = UnbalancedEmbedding(reference, reach=reach, blur=0.1, backend=backend)
    features, slopes = gradients(layer, torch.cat([x, x + far], 1))
    power = (reach**2 + 0.01) / (2 * reach**2 + 0.01)
    assert gap(features, layer(x) * 0.5**power) < 0.003
    assert slopes[:, :40].any()
    assert not slopes[:, 40:].any()
    nothing, slopes = gradients(layer, torch.stack([x[0], x[1] + far]))
    assert gap(nothing[0], layer(x)[0]) < 0.003
    assert not nothing[1].any()
    assert not slopes[1].any()


@pytest.mark.parametrize("far", [30.0, 1e9])
def test_a_far_reference_point_finds_its_own_mass_or_none(backend, far):
    y, x = torch.randn(200, 2).double(), torch.randn(2, 50, 2).double()
    y[0], x[0, 0] = far, far + 0.25
    moved = UnbalancedEmbedding(y, blur=0.1, backend=backend).transport(x)
    assert_close(moved.maps[0, 0, 0], x[0, 0], atol=1e-3, rtol=0)
    assert moved.growth[:, 0, 0].tolist() == pytest.approx([200 / 50, 0], abs=0.2)


@pytest.mark.parametrize("reach", [0.1, 1, 10, 100])
@pytest.mark.parametrize("kind", ["tails", "clusters", "shifted"])
def test_hard_clouds_converge(backend, kind, reach):
    corners = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    x = {
        "tails": torch.empty(2, 200, 2).cauchy_(),
        "clusters": corners[[0] * 61 + [1] * 28 + [2] * 11] + 0.01 * torch.randn(2, 100, 2),
        "shifted": torch.randn(2, 50, 2) * reach + reach,
    }[kind]
    y = references.gaussian(20) if kind == "shifted" else references.kmeans(x.flip(2), 20)
    expected = unbalanced_embedding(x.double(), y, reach=reach, tol=1e-6).view(2, 20, 3)
    found = unbalanced_embedding(x, y, reach=reach, backend=backend).view(2, 20, 3)
    assert (found - expected).norm() < 0.01 * max(expected[..., :2].norm(), 0.1)


@pytest.mark.parametrize("reach", [0.3, 1, 30])
@pytest.mark.parametrize("wanted", range(5))
def test_gradients_are_finite_differences(backend, reference, x, reach, wanted):
    inputs = [x, torch.rand(2, 40), reference.points, reference.weights, torch.tensor(0.15)]
    x[0, 0], inputs[1][1, 3], slope = 1e9, 0, torch.randn(2, 36)

    def loss(own, **options):
        x, a, y, b, blur = (own if k == wanted else e.to(own.dtype) for k, e in enumerate(inputs))
        features = unbalanced_embedding(x, Measures(y, b), a, reach=reach, blur=blur, **options)
        return (features * slope).sum()

    leaf = inputs[wanted].clone().requires_grad_()
    (found,) = torch.autograd.grad(loss(leaf, backend=backend), leaf)
    for direction in (torch.rand_like(leaf), found.relu() + 1e-3):
        ends = [
            loss(inputs[wanted].double() + h * direction.double(), tol=1e-12) for h in (0, 1e-7)
        ]
        expected = (ends[1] - ends[0]).item() / 1e-7
        scale = (found * direction).norm().item()
        assert (found * direction).sum().item() == pytest.approx(
            expected, abs=0.01 * scale, rel=0.01
        )


def test_forward_mode_and_second_derivatives():
    def features(x, a, y, b, blur):
        return unbalanced_embedding(x, Measures(y, b), a, blur=blur, tol=1e-12, keep_mass=True)

    shapes = (1, 5, 2), (1, 5), (1, 3, 2), (1, 3), ()
    inputs = [(torch.rand(each).double() + 0.3).requires_grad_() for each in shapes]
    assert torch.autograd.gradcheck(features, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(features, inputs, fast_mode=True)


def test_ordinary_rows_stay_in_compiled_code(mnist, monkeypatch):
    images, reference = mnist[0][:16].float(), references.kmeans(mnist[0][:64], 30)
    layers = [UnbalancedEmbedding(reference, backend=each) for each in ("geomloss", "fused")]
    expected = gradients(layers[0], images)
    monkeypatch.delattr(ascent, "solve")
    monkeypatch.delattr(adjoint, "pull_back")
    for found, right in zip(gradients(layers[1], images), expected, strict=True):
        assert gap(found, right) < 0.003


def test_tiles_that_are_not_kept_give_the_same(reference, monkeypatch):
    x, layer = torch.randn(1, 300, 2) + 3, UnbalancedEmbedding(reference, backend="geomloss")
    expected = gradients(layer, x, torch.ones(1, 300))
    monkeypatch.setattr(tiles, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(tiles, "tile_entries", lambda _: 64)
    for found, right in zip(gradients(layer, x, torch.ones(1, 300)), expected, strict=True):
        assert gap(found, right) < 0.002


def test_a_blank_pixel_beside_an_unmatched_point_has_a_bounded_slope(backend):
    x, a = torch.tensor([[[-1.0], [1.0]]]), torch.tensor([[1.0, 0.0]])
    layer = UnbalancedEmbedding(x[0] * 1.01, reach=0.1, backend=backend)
    assert 1 < gradients(layer, x, a)[2].abs().max() < 1e4


def test_padding_zero_weights_and_units_of_mass_change_nothing(backend, reference, x):
    layer, weights = UnbalancedEmbedding(reference, backend=backend), torch.rand(2, 40) + 0.1
    expected, mask = layer(x, weights), (torch.arange(50) < 40).expand(2, -1)
    padded, more = (
        torch.cat([x, x[:, :10] * torch.nan], 1),
        torch.cat([weights, 0 * weights[:, :10]], 1),
    )
    assert gap(layer(padded, more, mask=mask), expected) < 0.003
    assert gap(layer(padded.nan_to_num(1e9), more * 1e-30), expected) < 0.003
    assert gap(layer([x[0], x[1, :7]], [weights[0] * 1e30, weights[1, :7]])[0], expected[0]) < 0.003
    points = torch.cat([reference.points, torch.full((1, 1, 2), 1e6)], 1)
    spare = Measures(points, torch.cat([reference.weights, torch.zeros(1, 1)], 1))
    features, slopes = gradients(UnbalancedEmbedding(spare, backend=backend), x, weights)[:2]
    assert gap(features[:, :36], expected) < 0.003
    assert not features[:, 36:].any()
    assert slopes.isfinite().all()


@pytest.mark.parametrize("kind", EMPTIES)
def test_an_empty_measure_is_refused_or_zero(backend, kind):
    (x, options, row), y = EMPTIES[kind](), references.gaussian(9)
    with pytest.raises(ValueError, match=f"Sample {row} is empty.*on_empty"):
        UnbalancedEmbedding(y, backend=backend)(x, **options)
    layer = UnbalancedEmbedding(
        y, backend=backend, on_empty="zeros", learnable=True, keep_mass=True
    )
    features = layer(x, **options)
    assert features.any(1).tolist() == [k != row for k in range(3)]
    features.sum().backward()
    assert layer.reference_points.grad.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_bad_input_names_the_sample(backend, reference, x, bad):
    layer, weights = UnbalancedEmbedding(reference, backend=backend), torch.ones(2, 40)
    assert layer(x[:0]).shape == (0, 36)
    weights[1, 2] = -1
    with pytest.raises(ValueError, match="Sample 1 has a negative"):
        layer(x, weights)
    x[1, 7] = bad
    with pytest.raises(ValueError, match=r"Sample 1 has a point.*not finite"):
        layer(x)


def test_a_short_solve_warns(backend, reference, x):
    with pytest.warns(ConvergenceWarning, match="max_iter=2.*LOTEmbedding with blur=0"):
        UnbalancedEmbedding(reference, backend=backend, max_iter=2)(x)


def test_vmap_and_export_give_the_same(reference, x):
    layer = UnbalancedEmbedding(reference, keep_mass=True)
    assert_close(torch.func.vmap(layer)(x[:, None])[:, 0], layer(x))
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
    torch.compiler.reset()
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_a_sentinel_on_both_sides_costs_few_iterations(backend):
    x = torch.randn(4, 256, 2)
    x[:, 0] = 1e4
    layer = UnbalancedEmbedding(references.kmeans(x, 64), reach=0.1, backend=backend)
    assert layer.transport(x).iterations.max() < 300
