"""The sliced embedding's contract, for the compiled kernels and for their torch twin."""

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from torch_lot import EmptyMeasureError, Measures, SlicedEmbedding, as_measures, references
from torch_lot.functional import sliced_embedding
from torch_lot.ops.registry import FUSED_KERNELS
from torch_lot.solvers.sliced import lines

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["compiled", "torch", pytest.param("cuda", marks=CUDA)])
def embed(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.delitem(FUSED_KERNELS, ("sliced", "cpu"))
    device = "cuda" if request.param == "cuda" else "cpu"

    def call(x, weights=None, *, mask=None, directions=None, quantiles=8, **options):
        measures = as_measures(x, weights, mask=mask)
        directions = references.directions(5) if directions is None else directions
        given = measures.to(device), directions.to(device)
        return sliced_embedding(*given, quantiles=quantiles, **options).cpu()

    return call


def by_plans(points, weights, directions, quantiles):
    """From POT's exact plans between each projection and equal shares."""
    rows = []
    for x, a in zip(points.double().numpy(), weights.double().numpy(), strict=True):
        for direction in directions.double().numpy():
            line = x @ direction / np.linalg.norm(direction)
            plan = ot.emd_1d(line, np.arange(quantiles, dtype=float), a / a.sum())
            rows.append(line @ plan * quantiles)
    return torch.tensor(np.array(rows)).view(len(points), -1) / (len(directions) * quantiles) ** 0.5


@pytest.mark.parametrize(
    ("rows", "count", "dim", "slices", "quantiles"),
    [(3, 50, 2, 5, 7), (2, 1, 3, 4, 3), (2, 131, 37, 70, 16), (37, 20, 3, 3, 4), (1, 9, 1, 1, 40)],
)
def test_features_are_the_means_of_shares_in_pots_plans(embed, rows, count, dim, slices, quantiles):
    x, weights = torch.randn(rows, count, dim), torch.rand(rows, count) + 0.01
    directions = torch.randn(slices, dim)
    for a in (weights, torch.ones_like(weights)):
        found = embed(x, a, directions=directions, quantiles=quantiles)
        assert_close(found, by_plans(x, a, directions, quantiles).float(), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1, 20, 33), (35, 1, 9, 8), (2, 1, 70, 65), (9, 1, 3, 4, 5)])
def test_pixels_are_masses_at_their_centres(embed, shape):
    images = torch.randn(shape).relu()
    measures, directions = Measures.from_images(images), references.directions(6, len(shape) - 2)
    expected = by_plans(measures.points, measures.weights, directions, 8)
    assert_close(embed(images, directions=directions), expected.float(), atol=1e-6, rtol=1e-4)


def test_distances_tend_to_pots_sliced_wasserstein_from_below(embed):
    x, y = torch.randn(60, 5).double(), torch.rand(40, 5).double() * 3
    directions = references.directions(20, 5).double()
    unit = (directions / directions.norm(dim=1, keepdim=True)).T.numpy()
    exact = ot.sliced_wasserstein_distance(x.numpy(), y.numpy(), projections=unit)
    coarse, fine, whole = (
        torch.dist(*embed([x, y], directions=directions, quantiles=count)) for count in (4, 32, 120)
    )
    assert coarse < fine < whole == pytest.approx(exact, rel=1e-9)
    assert fine > 0.99 * exact


def test_on_a_line_it_gives_scipys_distance_and_the_quantile_function(embed):
    x, y, line = torch.randn(30, 1).double(), torch.rand(20, 1).double(), torch.ones(1, 1)
    first, second = embed([x, y], directions=line, quantiles=60) * 60**0.5
    assert (first - second).abs().mean() == pytest.approx(
        stats.wasserstein_distance(x[:, 0], y[:, 0])
    )
    expected = np.quantile(x[:, 0].numpy(), (np.arange(60) + 0.5) / 60, method="inverted_cdf")
    assert_close(first, torch.tensor(expected))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 10**6))
def test_any_count_is_sorted_and_shifts_and_scalings_are_linear(count, slices, seed):
    x = torch.randn(2, count, 2, generator=torch.Generator().manual_seed(seed)).double()
    layer, shift = SlicedEmbedding(2, slices, count).double(), torch.tensor([3.0, -1.0]).double()
    unit = layer.directions / layer.directions.norm(dim=1, keepdim=True)
    expected = 2 * (unit @ x.mT).sort(2).values + (unit @ shift)[:, None]
    assert_close(layer(2 * x + shift) * (slices * count) ** 0.5, expected.flatten(1))


def _slopes(embed, x, weights, directions):
    leaves = [
        each.clone().requires_grad_() for each in (x, weights, directions) if each is not None
    ]
    features = embed(*leaves[:-1], directions=leaves[-1])
    return torch.autograd.grad(features.sin().sum(), leaves)


@pytest.mark.parametrize(
    "shape", [(3, 70, 3), (20, 9, 2), (1, 1, 6, 7), (34, 1, 5, 4), (2, 1, 70, 65)], ids=str
)
def test_gradients_are_those_of_finite_differences(embed, shape):
    """Blank pixels and weightless points can only gain mass, so the differences are one-sided."""
    mass = torch.rand(shape if len(shape) > 3 else shape[:2]).double().sub(0.2).relu()
    x, weights = (mass, None) if len(shape) > 3 else (torch.randn(shape).double(), mass)
    directions = torch.randn(
        40 if shape[0] == 3 else 3, 2 if weights is None else shape[2]
    ).double()
    given = [each for each in (x, weights, directions) if each is not None]

    def loss(values):
        return embed(*values[:-1], directions=values[-1]).sin().sum()

    for k, slope in enumerate(_slopes(embed, x, weights, directions)):
        step = torch.rand_like(slope) * (torch.rand_like(slope) < 0.5)
        moved = [each + 1e-8 * step if j == k else each for j, each in enumerate(given)]
        change = (loss(moved) - loss(given)).item() / 1e-8
        assert (slope * step).sum() == pytest.approx(change, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("rows", [2, 9])
def test_points_that_the_rows_share_get_their_gradient(embed, rows):
    points = torch.randn(1, 4100, 2).double().requires_grad_()
    images = torch.rand(rows, 1, 50, 82).double()
    shared = Measures.from_images(images).moved(lambda _: points)
    own = Measures(points.expand(rows, -1, -1).contiguous(), images.flatten(1))
    assert_close(*(torch.autograd.grad(embed(x).square().sum(), points)[0] for x in (shared, own)))


def test_large_grids_are_sorted_in_groups_and_tiled_in_runs(monkeypatch):
    images, directions = torch.rand(70, 1, 6, 7).double(), torch.randn(5, 2).double()

    def results():
        call = lambda x, directions: sliced_embedding(x, directions, quantiles=4)  # noqa: E731
        return call(images, directions), *_slopes(call, images, None, directions)

    whole = results()
    monkeypatch.setattr(lines, "GROUP", 90)
    monkeypatch.setattr(lines, "RUN", 1)
    assert_close(results(), whole)


def test_derivatives_of_higher_order_in_forward_mode_and_under_vmap():
    given = [each.double() for each in (torch.randn(2, 7, 2), torch.rand(2, 7), torch.randn(3, 2))]

    def call(x, weights, directions):
        return sliced_embedding(x, directions, weights, quantiles=3)

    leaves = [each.clone().requires_grad_() for each in given]
    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)
    one = torch.func.grad(lambda x, a: call(x[None], a[None], given[2]).square().sum())
    expected = torch.autograd.grad(call(*leaves).square().sum(), leaves[0])[0]
    assert_close(torch.func.vmap(one)(*given[:2]), expected)


@pytest.mark.parametrize("padding", [0.0, 1e9, torch.nan])
def test_padding_and_ragged_rows_change_nothing(embed, padding):
    x, sizes = torch.randn(20, 50, 2), torch.randint(1, 50, (20,))
    mask = torch.arange(50) < sizes[:, None]
    padded = x.where(mask[..., None], padding).requires_grad_()
    clouds = [row[:size].requires_grad_() for row, size in zip(x, sizes, strict=True)]
    found, ragged = embed(padded, mask=mask), embed(clouds)
    assert_close(found, torch.cat([embed(cloud[None]) for cloud in clouds]))
    assert_close(found, ragged)
    (found.square().sum() + ragged.square().sum()).backward()
    assert_close(padded.grad[mask], torch.cat([cloud.grad for cloud in clouds]))
    assert not padded.grad[~mask].any()


@pytest.mark.parametrize("factor", [1e-30, 1e-20, 1e20, 1e30])
def test_any_units_of_mass_and_of_length(embed, factor):
    x, weights, images = torch.randn(4, 50, 2), torch.rand(4, 50), torch.rand(9, 1, 5, 6)
    assert_close(embed(x * factor, weights * factor) / factor, embed(x, weights))
    assert_close(embed(images * factor), embed(images))


def test_types_and_layouts(embed):
    x, pixels = torch.randn(4, 2, 50).mT, torch.randint(255, (9, 1, 5, 6), dtype=torch.uint8)
    assert_close(embed(pixels), embed(pixels.float()))
    assert_close(embed(x.half()), embed(x.half().float().contiguous()))
    assert_close(embed(x, torch.ones(4, 50).double()), embed(x))
    assert_close(embed(x.numpy()[::-1]), embed(x).flip(0))
    with torch.autocast("cpu"):
        assert_close(embed(x), embed(x.clone()).float())
    assert embed(x[:0]).shape == embed(pixels[:0]).shape == (0, 40)


@pytest.mark.parametrize("far", [-1e30, 1e9])
def test_a_sentinel_or_an_offset_spoils_no_other_share(embed, far):
    x, line = torch.randn(1, 999, 1), torch.ones(1, 1)
    near, wild = (
        embed(torch.cat([x, torch.full((1, 1, 1), value)], 1), directions=line, quantiles=7)
        for value in (np.sign(far) * 10, far)
    )
    kept = slice(1, None) if far < 0 else slice(-1)
    assert_close(wild[:, kept], near[:, kept])
    shifted = embed(x.double() + 1e9, directions=line) - 1e9 / 8**0.5
    assert_close(shifted, embed(x.double(), directions=line), atol=3e-6, rtol=0)


@pytest.mark.parametrize("shape", [(4, 1, 5, 5), (40, 1, 5, 5)])
def test_bad_and_empty_samples_are_named(embed, shape):
    for value, message in (
        (-1.0, "negative"),
        (torch.nan, "not finite"),
        (torch.inf, "not finite"),
    ):
        images = torch.rand(shape)
        images[2, 0, 1, 1] = value
        with pytest.raises(ValueError, match=f"Sample 2 .*{message}"):
            embed(images)
    images[2] = 0
    with pytest.raises(EmptyMeasureError, match=r"Sample 2 .*on_empty"):
        embed(images)
    features = embed(images.requires_grad_(), on_empty="zeros")
    features.sum().backward()
    assert not features[2].any()
    assert not images.grad[2].any()
    assert_close(features[3:], embed(images[3:]))
    x = torch.randn(4, 9, 2).index_fill_(0, torch.tensor([1]), torch.nan)
    with pytest.raises(ValueError, match=r"Sample 1 has a point that is not finite"):
        embed(x)
    with pytest.raises(ValueError, match="direction is zero"):
        embed(x[:1], directions=torch.zeros(1, 2))
