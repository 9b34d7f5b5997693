"""Matrices of exact distances, their gradients by weights, and search."""

import numpy as np
import ot
import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

from torch_lot import (
    Measures,
    WassersteinNeighbors,
    pairwise_wasserstein,
    references,
    wasserstein_distance,
)
from torch_lot.embedding import matrices
from torch_lot.nn import neighbors


def by_pot(x, a, y, b):
    x, a, y, b = (each.detach().double().numpy() for each in (x, a, y, b))
    return ot.emd2(a / a.sum(), b / b.sum(), ot.dist(x, y)) ** 0.5


def matrix_by_pot(first, second):
    rows = [[(m.points[0], m.weights[0]) for m in each] for each in (first, second)]
    return torch.tensor([[by_pot(*x, *y) for y in rows[1]] for x in rows[0]], dtype=torch.float64)


def ragged(sizes, dim):
    points = [torch.randn(size, dim).double() for size in sizes]
    return Measures.from_list(points, [torch.rand(size).double() for size in sizes])


@pytest.mark.parametrize("dim", [1, 2, 12])
def test_matrices_are_pots(dim):
    first, second = ragged([9, 1, 70, 4, 9], dim), ragged([40, 2, 18], dim)
    expected = matrix_by_pot(first, second)
    assert_close(pairwise_wasserstein(first, second), expected)
    assert_close(pairwise_wasserstein(second, first), expected.T)
    assert_close(pairwise_wasserstein(first), matrix_by_pot(first, first))
    assert pairwise_wasserstein(first[:0], second).shape == (0, 3)


def test_matrices_of_images_copies_and_far_points(mnist):
    images = mnist[0][[0, 1, 2, 0]]
    found, measures = pairwise_wasserstein(images), Measures.from_images(images).to(torch.float64)
    assert_close(found, matrix_by_pot(measures, measures).float())
    x = torch.rand(3, 60, 2).double()
    far = torch.cat([x, torch.full((3, 1, 2), 1e9)], 1)
    assert_close(pairwise_wasserstein(far, far), pairwise_wasserstein(x, x) * (60 / 61) ** 0.5)
    images[2] = 0
    with pytest.raises(ValueError, match="second batch's sample 2 is empty"):
        pairwise_wasserstein(images[:1], images)


def row_by_row(first, second):
    return wasserstein_distance(first, second[[1, 0]])


@pytest.mark.parametrize("distance", [row_by_row, pairwise_wasserstein])
@pytest.mark.parametrize(("dim", "sizes"), [(1, (6, 4)), (2, (7, 3)), (3, (3, 8))])
def test_derivatives_by_points_and_weights_of_both_sides(distance, dim, sizes):
    given = [each for n in sizes for each in (torch.randn(2, n, dim), torch.rand(2, n) + 0.1)]
    given = [each.double().requires_grad_() for each in given]

    def call(x, a, y, b):
        return distance(Measures(x, a), Measures(y, b))

    assert torch.autograd.gradcheck(call, given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, given, fast_mode=True)


@pytest.mark.parametrize("distance", [wasserstein_distance, pairwise_wasserstein])
@pytest.mark.parametrize("grid", [(14,), (4, 5)])
def test_a_blank_pixels_gradient_is_that_of_adding_mass_to_it(distance, grid):
    images = torch.randn(2, 1, 1, *grid).double().relu().requires_grad_()
    points = Measures.from_images(images[0]).points[0]
    distance(*map(Measures.from_images, images)).sum().backward()
    pixels, expected = images.detach().flatten(1), []
    for step in 1e-7 * torch.eye(pixels.numel()).double().view(-1, *pixels.shape):
        moved, still = (by_pot(points, a, points, b) for a, b in (pixels + step, pixels))
        expected.append((moved - still) / 1e-7)
    assert_close(images.grad.flatten(), torch.tensor(np.array(expected)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dim", [1, 2])
def test_at_a_kink_the_gradient_lies_between_the_two_slopes(dim):
    """Equal weights make a matching, whose tree has many arcs that carry nothing."""
    (x, y), ones = torch.randn(2, 1, 12, dim).double(), torch.ones(12).double()
    weights = ones[None].clone().requires_grad_()
    wasserstein_distance(Measures(x, weights), y).backward()
    for step in 1e-6 * torch.randn(20, 12).double():
        moved, still = (by_pot(x[0], a, y[0], ones) for a in (ones + step, ones))
        assert weights.grad[0] @ step <= moved - still + 1e-11


def test_a_barycenters_weights_move_it_along_the_way():
    cloud, weights = torch.rand(8, 2), torch.tensor([3.0, 1.0, 0.0, 5.0])
    data = [cloud, cloud + 4, cloud + 99, cloud - 2]
    found = references.barycenter(data, 8, torch.tensor([0, 0, 0, 1]), weights=weights)
    assert wasserstein_distance(found, [cloud + 1, cloud - 2]).max() < 1e-5
    many = cloud + (torch.arange(400) == 7).view(-1, 1, 1)  # one of them has half of the weight
    found = references.barycenter(many, 8, weights=1 + 398 * (np.arange(400) == 7), samples=50)
    assert wasserstein_distance(found, [cloud + 0.5]) < 0.03
    for bad, message in (([0, 0, 0, 0], "all 0"), ([1, 1, -1, 1], "below 0"), ([1], "each row")):
        with pytest.raises(ValueError, match=message):
            references.barycenter(data, 8, weights=bad)


def recall(found, exact, k):
    return (exact.gather(1, found.indices) <= exact.kthvalue(k).values[:, None]).float().mean()


def test_neighbours_of_digits_are_those_of_brute_force(mnist):
    data, queries = mnist[0][:600], mnist[0][-6:]
    found, exact = WassersteinNeighbors().fit(data)(queries), pairwise_wasserstein(queries, data)
    assert recall(found, exact, 10) == 1
    assert_close(found.distances, exact.gather(1, found.indices))
    assert (found.distances.diff() >= 0).all()


def test_the_search_goes_further_where_embeddings_mislead():
    data, queries = ragged([5 + k % 20 for k in range(400)], 16), ragged([8, 30, 12, 20], 16)
    exact = pairwise_wasserstein(queries, data)
    assert recall(WassersteinNeighbors().fit(data)(queries, 5), exact, 5) >= 0.95
    few = WassersteinNeighbors(references.gaussian(4, 16), candidates=5).fit(data)
    assert recall(few(queries, 5), exact, 5) < 0.8


def test_channels_are_summed_and_a_state_restores_the_search():
    images = torch.rand(30, 2, 4, 5)
    search = WassersteinNeighbors().fit(images.numpy())
    exact = sum(
        pairwise_wasserstein(images[:3, [c]], images[:, [c]]).square() for c in (0, 1)
    ).sqrt()
    assert_close(tuple(search(images[:3], 30)), tuple(exact.sort()))
    for twin in (WassersteinNeighbors(), WassersteinNeighbors().fit(images[:4, :1])):
        twin.load_state_dict(load(save(search.state_dict())))
        assert_close(twin.half()(images[:3], 4), search(images[:3], 4))
    assert search(images[:0], 4).indices.shape == (0, 4)
    with pytest.raises(ValueError, match="k=31 is too many"):
        search(images, 31)
    with pytest.raises(ValueError, match="channels=2"):
        search(images[:, :1])
    with pytest.raises(ValueError, match=r"fit\(data\)"):
        WassersteinNeighbors()(images)


def test_a_near_copy_of_the_query_does_not_send_the_search_through_everything(monkeypatch):
    data = torch.rand(600, 12, 2) + 5 * torch.randn(600, 1, 2)
    search, solved = WassersteinNeighbors().fit(data), []

    def counted(targets, *query):
        solved.append(targets.rows())
        return matrices.compute_squared_distances(targets, *query)

    monkeypatch.setattr(neighbors, "compute_squared_distances", counted)
    assert search(data[:20] + 1e-6, 3).indices[:, 0].tolist() == list(range(20))
    assert sum(solved) < 20 * 64
