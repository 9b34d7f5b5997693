"""The sliced layer, its inverse, and signed input to both embeddings."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_lot import LOTEmbedding, Measures, SlicedEmbedding, references
from torch_lot.functional import lot_embedding


def blob(grid, centre, width):
    points = Measures.from_images(torch.ones(1, 1, *grid)).points[0]
    return ((points - torch.tensor(centre)).square().sum(1) / (-2 * width**2)).exp().view(grid)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dim", [2, 3, 8])
def test_default_directions_favour_no_axis(dim):
    directions = SlicedEmbedding(dim).directions
    assert_close(directions.norm(dim=1), torch.ones(len(directions)))
    assert_close(
        directions.T @ directions * dim / len(directions), torch.eye(dim), atol=0.06, rtol=0
    )


def test_learnable_directions_find_the_axis_that_matters():
    layer, labels = SlicedEmbedding(6, 1, 4, learnable=True), torch.arange(64) % 2
    x = torch.randn(64, 40, 6)
    x[..., 4] *= 1 + labels[:, None]
    net = nn.Sequential(layer, nn.Linear(4, 2))
    optimiser = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), labels).backward()
        optimiser.step()
    assert layer.directions[0, 4].abs() > 0.95 * layer.directions.norm()
    twin = SlicedEmbedding(6, 1, 4)
    twin.load_state_dict(layer.state_dict())
    assert_close(twin(x), layer(x))


def test_it_compiles_exports_and_runs_in_half_precision_and_on_meta():
    layer, x = SlicedEmbedding(2, 4, 3, signed=True, channels=2), torch.randn(3, 2, 5, 6)
    expected = layer(x)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(torch.export.export(layer, (x,)).module()(x), expected)
    assert_close(layer.bfloat16()(x), expected.bfloat16())
    with torch.device("meta"):
        assert SlicedEmbedding(5)(torch.empty(3, 9, 5)).shape == (3, 64 * 32)


def test_wrong_shapes_and_options_say_what_would_work():
    with pytest.raises(ValueError, match=r"slices of dim=2.*dim=3 if these are clouds"):
        SlicedEmbedding(2)(torch.rand(4, 50, 3))
    with pytest.raises(ValueError, match="channels=3 if these are signals"):
        SlicedEmbedding(1)(torch.rand(4, 3, 50))
    with pytest.raises(ValueError, match="one slice"):
        SlicedEmbedding(1, 8)
    with pytest.raises(ValueError, match="leave log_mass out"):
        SlicedEmbedding(signed=True, log_mass=True)
    with pytest.raises(ValueError, match="dim=2"):
        SlicedEmbedding().inverse(torch.zeros(1, 1024), (8,))


def test_the_inverse_gives_digits_back_with_their_mass(mnist):
    images, layer = mnist[0][:16] / 255, SlicedEmbedding(2, 45, 40, log_mass=True)
    features = layer(images).requires_grad_()
    found = layer.inverse(features, (28, 28))
    assert error(found, images) < 0.18
    assert found.min() >= 0
    assert_close(found.sum((1, 2, 3)), images.sum((1, 2, 3)))
    assert torch.autograd.grad(found.square().sum(), features)[0].isfinite().all()


@pytest.mark.parametrize("grid", [(100,), (30, 51), (20, 24, 18)])
def test_halfway_between_two_blobs_is_one_blob(grid):
    layer, spacing = SlicedEmbedding(len(grid), quantiles=64), 2 / max(grid)
    left, middle, right = (blob(grid, [x] * len(grid), 0.17) for x in (-0.2, 0.0, 0.2))
    features = layer(torch.stack([left, right])[:, None]).mean(0, keepdim=True)
    assert error(layer.inverse(features, grid)[0, 0], middle / middle.sum()) < 0.1
    assert_close(*(layer.inverse(k * features, grid, spacing=k * spacing) for k in (1, 4)))


def layers(dim, size, **options):
    grid = references.grid((size,) * dim)
    return SlicedEmbedding(dim, quantiles=size, **options), LOTEmbedding(grid, **options)


@pytest.mark.parametrize("kind", [0, 1])
def test_signed_embeds_both_parts_and_their_masses(kind):
    x = torch.randn(5, 3, 40)
    x[1], x[2, 0] = x[1].abs(), 0
    signed, plain = (
        layers(1, 8, channels=3, signed=True)[kind],
        layers(1, 8, channels=6, on_empty="zeros")[kind],
    )
    parts = torch.cat([x.relu(), (-x).relu()], 1)
    assert_close(signed(x), torch.cat([plain(parts), parts.sum(2)], 1))
    assert signed(x).shape == (5, signed.out_features)
    x[3, 2, 7] = torch.nan
    with pytest.raises(ValueError, match=r"Sample 3, channel 2, .*not finite"):
        signed(x)


@pytest.mark.parametrize("kind", [0, 1])
def test_signed_weights_of_dense_and_ragged_clouds_have_gradients(kind):
    layer, x = layers(2, 3, signed=True, channels=2)[kind], torch.randn(4, 9, 2)
    weights, sizes = torch.randn(4, 9).requires_grad_(), [9, 0, 5, 7]
    mask = torch.arange(9) < torch.tensor(sizes)[:, None]
    dense = layer(Measures(x, weights, mask=mask))
    ragged = layer(Measures.from_list(x[mask].split(sizes), weights[mask].split(sizes)))
    assert_close(dense, ragged, atol=2e-3, rtol=0)
    slopes = [torch.autograd.grad(each.square().sum(), weights)[0] for each in (dense, ragged)]
    assert error(*slopes) < 0.02
    assert not layer(Measures.from_list([x[0, :0]] * 2)).any()


@pytest.mark.parametrize("grid", [(120,), (32, 32)])
def test_the_inverse_gives_a_signed_signal_back(grid):
    wave = 3 * blob(grid, [-0.4] * len(grid), 0.16) - blob(grid, [0.4] * len(grid), 0.16)
    x = torch.stack([wave, -20 * wave.abs(), 0 * wave, -wave]).view(2, 2, *grid)
    sliced, lot = layers(len(grid), 200 if len(grid) == 1 else 40, channels=2, signed=True)
    back = lot.inverse(lot(x))
    for found in (sliced.inverse(sliced(x), grid), back.to_images(grid).view_as(x)):
        assert not found[1, 0].any()
        for place in ((0, 0), (0, 1), (1, 1)):
            assert error(found[place], x[place]) < 0.15
            assert found[place].sum() == pytest.approx(x[place].sum().item(), rel=1e-4)
    assert_close(back.weights.sum(1), x.flatten(2).sum(2).flatten(), rtol=1e-4, atol=0)


def test_the_functional_twin_takes_signed_too():
    x, reference = torch.randn(2, 1, 6, 6), references.gaussian(5)
    assert_close(lot_embedding(x, reference, signed=True), LOTEmbedding(reference, signed=True)(x))
