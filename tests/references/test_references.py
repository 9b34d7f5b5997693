import ot
import pytest
import torch

from tests.oracles import pot_cost, support
from torch_lot import PGA, Measures, references
from torch_lot.references.recipe import Recipe


@pytest.mark.parametrize(("size", "dim"), [(70, 1), (70, 2), (2000, 2), (64, 3), (64, 32)])
def test_a_gaussian_is_centred_isotropic_repeatable_and_in_frame(size, dim):
    state, points = torch.get_rng_state(), references.gaussian(size, dim).points[0]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(points, references.gaussian(size, dim).points[0])
    assert points.abs().max() <= 1
    assert points.mean(0).abs().max() < 1e-6
    assert points.std(0).min() > 0.95 * points.std(0).max()


def test_kmeans_finds_clusters_and_counts_each_measure_equally():
    clouds = [
        0.01 * torch.randn(n, 2) + centre for n, centre in ((1000, 0), (10, 5), (10, 5), (10, 5))
    ]
    reference = references.kmeans(clouds, 2)
    order = reference.points[0, :, 0].argsort()
    torch.testing.assert_close(
        reference.points[0, order], torch.tensor([[0.0, 0], [5, 5]]), atol=0.02, rtol=0
    )
    assert reference.weights[0, order].tolist() == [0.25, 0.75]


def test_kmeans_repeats_points_if_there_are_too_few():
    reference = references.kmeans(torch.ones(3, 1, 1, 2), 5)
    assert reference.points.shape == (1, 5, 2)
    assert reference.weights[reference.points[..., 1] > 0].sum() == pytest.approx(0.5)


@pytest.mark.parametrize("fit", [references.kmeans, references.barycenter])
def test_fitted_references_are_seeded(fit, mnist):
    first, again, other = (
        fit(mnist[0][:60], 12, samples=30, seed=seed).points for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_barycenter_of_shifts_and_scalings_is_the_mean_one_for_each_label():
    shape, scales, shifts = torch.randn(1, 15, 3), torch.rand(8, 1, 1) + 0.5, torch.randn(8, 1, 3)
    labels = torch.tensor([7, 3] * 4)
    found = references.barycenter(shape * scales + shifts, 15, labels)
    for row, label in enumerate((3, 7)):
        expected = shape * scales[labels == label].mean() + shifts[labels == label].mean(0)
        assert pot_cost(support(found, row), support(Measures(expected))) < 1e-10


def test_the_barycenter_is_as_good_as_pots(mnist):
    data = Measures.from_images(mnist[0][mnist[1] == 3][:30])
    parts = [support(data, row) for row in range(30)]
    start, even = support(references.gaussian(40))
    theirs = ot.lp.free_support_barycenter(*map(list, zip(*parts, strict=True)), start)
    ours = support(references.barycenter(data, 40))
    assert sum(pot_cost(p, ours) for p in parts) < 1.01 * sum(
        pot_cost(p, (theirs, even)) for p in parts
    )


def test_large_clouds_are_sampled_without_bias():
    clouds = [torch.rand(20_000, 1), torch.rand(100, 1)]
    found = references.barycenter(clouds, 4).points.flatten().sort().values
    torch.testing.assert_close(found, torch.tensor([1, 3, 5, 7]) / 8, atol=0.04, rtol=0)


def test_several_barycenters_a_class_find_its_styles():
    centres = torch.tensor([0.0, 10, 20, 30]).repeat_interleave(5)
    data = Measures(0.1 * torch.randn(20, 8, 2) + centres[:, None, None])
    means = Recipe("barycenter", 4, per_class=2).fit(data, centres >= 20).points.mean((1, 2))
    assert means.view(2, 2).sort().values.round().tolist() == [[0, 10], [20, 30]]


@pytest.mark.parametrize("fit", [lambda x: references.barycenter(x, 9), lambda x: PGA().fit(x)])
def test_images_without_a_channel_axis_are_not_taken_for_clouds(fit, mnist):
    with pytest.raises(ValueError, match=r"add a channel axis.*\.float\(\)"):
        fit(mnist[0][:9, 0])


@pytest.mark.parametrize("far", [1e12, 1e30])
def test_a_sentinel_takes_one_centre_and_leaves_the_rest_to_the_data(far):
    data = torch.randn(8, 256, 2)
    data[0, 0, 0] = far
    reference = references.kmeans(data, 32)
    assert (reference.weights > 0).all()
    assert reference.points.max().item() == pytest.approx(far)
    assert torch.cdist(data[1], reference.points[0].clamp_max(99)).amin(1).mean() < 0.35
