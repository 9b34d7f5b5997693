"""The blur: its default, learning it, and keeping it."""

import copy

import pytest
import torch
from torch.func import functional_call

from torch_lot import LOTEmbedding, Measures, references
from torch_lot.functional import lot_embedding


def test_small_references_keep_a_tenth(mnist):
    for reference in (references.gaussian(70), references.barycenter(mnist[0][:50], 70)):
        assert LOTEmbedding(reference).blur == 0.1


@pytest.mark.parametrize("side", [20, 128])
def test_a_grid_gets_six_tenths_of_a_pixel(side):
    grid = references.grid((side, side))
    pixel = 2 / side / grid.points.norm(dim=2).mean().item()
    assert LOTEmbedding(grid).blur == pytest.approx(0.6 * pixel, rel=1e-4)


def test_copies_and_weightless_points_are_not_neighbours():
    line = references.gaussian(60, 1).points
    weights = torch.ones(1, 180).index_fill(1, torch.arange(120, 180), 0)
    crowded = Measures(torch.cat([line, line, line + 1e-3], 1), weights)
    assert LOTEmbedding(crowded).blur == pytest.approx(LOTEmbedding(line).blur)
    assert LOTEmbedding(line).blur < 0.05
    assert LOTEmbedding(torch.ones(5, 2)).blur == 0.1


def test_a_fitted_reference_keeps_the_spread_within_far_clusters():
    data = torch.randn(8, 400, 2) + 100 * (torch.arange(400) % 2)[:, None] * torch.tensor([1, 0])
    across = LOTEmbedding(references.kmeans(data, 70))(data).view(8, 70, 2)[..., 1]
    assert 0.85 < across.square().sum(1).mean() / data[..., 1].square().mean() < 1


def test_the_function_has_the_layers_default_and_follows_it_in_derivatives():
    y, x = references.gaussian(24, 1).points[0], torch.randn(2, 30, 1)
    assert torch.equal(lot_embedding(x, y), LOTEmbedding(y)(x))
    y, b = y.double() + 0.002 * torch.randn(24, 1), torch.rand(1, 24).double() + 1
    assert LOTEmbedding(Measures(y[None], b)).blur < 0.1
    assert torch.autograd.gradcheck(
        lambda y, b: lot_embedding(x.double(), Measures(y[None], b), tol=1e-13),
        (y.requires_grad_(), b.requires_grad_()),
        check_forward_ad=True,
        fast_mode=True,
    )


def test_a_default_follows_a_new_reference_and_a_given_blur_stays():
    fine = torch.randn(40, 1) + 50 * (torch.arange(40) % 2)[:, None]
    default, given = (LOTEmbedding(references.gaussian(40, 1), blur=x) for x in (None, 0.3))
    for layer in (default, given):
        layer.set_reference(fine)
        assert torch.equal(layer.reference_points[0], fine)
    assert (default.blur, given.blur) == (LOTEmbedding(fine).blur, 0.3)
    given.blur = None
    assert given.blur == default.blur
    with pytest.raises(ValueError, match=r"shape \(1, 3, 1\)"):
        given.set_reference(fine[:3])


def test_a_blur_is_learned():
    reference, x = references.gaussian(9), torch.randn(8, 30, 2)
    layer, goal = LOTEmbedding(reference, learn_blur=True), LOTEmbedding(reference, blur=0.4)(x)
    optimiser = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        (layer(x) - goal).square().sum().backward()
        optimiser.step()
    assert layer.blur == pytest.approx(0.4, rel=0.02)
    with pytest.raises(ValueError, match="learn_blur"):
        layer.blur = 0


@pytest.mark.parametrize("options", [{}, {"blur": 0.7}, {"blur": 0}, {"learn_blur": True}])
@pytest.mark.parametrize("saved", ["fixed", "learned"])
def test_a_state_dict_brings_its_blur(saved, options):
    first = LOTEmbedding(torch.randn(6, 2), blur=0.3, learn_blur=saved == "learned")
    for parameter in first.parameters():
        parameter.data += 0.1
    second, x = LOTEmbedding(references.gaussian(6), **options), torch.randn(2, 9, 2)
    state = first.state_dict()
    before = copy.deepcopy(state)
    second.load_state_dict(state)
    assert second.blur == first.blur
    assert torch.equal(second(x), first(x))
    torch.testing.assert_close(state, before)


def test_an_exact_layers_state_makes_a_layer_exact():
    first, second = LOTEmbedding(torch.randn(6, 2), blur=0), LOTEmbedding(references.gaussian(6))
    second.load_state_dict(first.state_dict())
    x = torch.randn(2, 9, 2)
    assert torch.equal(second(x), first(x))


def test_a_functional_call_takes_the_blur_of_the_state():
    first, second = (LOTEmbedding(references.gaussian(6), blur=blur) for blur in (0.1, 0.5))
    x = torch.randn(2, 9, 2)
    assert torch.equal(functional_call(first, second.state_dict(), x), second(x))


@pytest.mark.parametrize("blur", [torch.tensor(0.0), torch.tensor(torch.nan), torch.ones(2)])
def test_a_bad_tensor_blur_is_refused(blur):
    with pytest.raises(ValueError, match="blur"):
        lot_embedding(torch.randn(2, 9, 2), references.gaussian(6), blur=blur)


def test_a_loaded_blur_stays_unless_it_was_the_default():
    line, other = references.gaussian(60, 1), torch.linspace(0, 1, 60)[:, None]
    for blur in (None, 0, 0.25):
        saved, loaded = LOTEmbedding(line, blur=blur), LOTEmbedding(torch.randn(60, 1))
        loaded.load_state_dict(saved.state_dict())
        for layer in (saved, loaded):
            layer.set_reference(other)
        assert loaded.blur == saved.blur


def test_the_default_sees_a_fine_cluster_beside_a_very_far_one():
    reference = torch.cat([torch.randn(28, 2), torch.full((4, 2), 1e9)])
    assert LOTEmbedding(reference).blur == 1e-6


def test_a_layer_says_what_to_do_with_a_tensor_blur_or_an_exact_state():
    reference = references.gaussian(4)
    with pytest.raises(TypeError, match="learn_blur"):
        LOTEmbedding(reference, blur=torch.tensor(0.2))
    exact = LOTEmbedding(reference, blur=0).state_dict()
    with pytest.raises(ValueError, match="learn_blur"):
        LOTEmbedding(reference, learn_blur=True).load_state_dict(exact)


def test_a_fine_grid_gives_an_even_image_back_without_a_bright_rim():
    layer = LOTEmbedding(references.grid((64, 64)))
    image = layer.inverse(layer(torch.ones(1, 1, 64, 64))).to_images((64, 64), width=0)[0, 0]
    assert image.max() < 1.3 * image.mean()  # 3.2 at blur=0.1


@pytest.mark.parametrize("key", ["reference_points", "reference_weights"])
def test_a_partial_state_dict_leaves_the_blur_unchanged(key):
    layer = LOTEmbedding(references.gaussian(60, 1), learn_blur=True)
    layer.blur_change.data.fill_(0.1)
    expected = layer.blur
    result = layer.load_state_dict({key: 2 * layer.state_dict()[key]}, strict=False)
    assert layer.blur == expected != 0.1
    assert {"base_blur", "blur_change"} <= set(result.missing_keys)


def test_a_current_state_dict_without_its_blur_is_not_taken_for_format_1():
    layer = LOTEmbedding(references.gaussian(60, 1))
    state, expected = layer.state_dict(), layer.blur
    del state["base_blur"]
    assert layer.load_state_dict(state, strict=False).missing_keys == ["base_blur"]
    assert layer.blur == expected != 0.1
