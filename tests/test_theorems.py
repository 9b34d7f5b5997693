"""The theorems of Moosmueller and Cloninger (2023), on exact embeddings.

They assume a reference with a density. A discrete reference point may split its mass, and its map
then averages the pieces. No point splits if both sides have equally many points of equal weight,
so that is the setting here wherever a statement needs it.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment, linprog

from tests.oracles import pot_cost, support
from torch_lot import LOTEmbedding, Measures, references

seeds, dims = st.integers(0, 2**20), st.integers(1, 4)
scales, shifts = st.floats(0.1, 10), st.floats(-10, 10)


def clouds(seed, count, size, dim):
    torch.manual_seed(seed)
    return torch.randn(count, size, dim, dtype=torch.float64)


def embed(x, size=24, blur=0):
    return LOTEmbedding(references.gaussian(size, x.shape[2]), blur=blur, tol=1e-10)(x)


def w2(first, second):
    return pot_cost(support(Measures(first[None])), support(Measures(second[None]))) ** 0.5


def lot(first, second):
    return torch.dist(embed(first[None]), embed(second[None])).item()


def separable(first, second):
    """Whether a hyperplane has the two sets strictly on its two sides, by a linear program."""
    signed = torch.cat(
        [torch.nn.functional.pad(z, (0, 1), value=1) * s for z, s in ((first, -1), (second, 1))]
    ).numpy()
    return linprog(
        np.zeros(signed.shape[1]), signed, -np.ones(len(signed)), bounds=(-1e4, 1e4)
    ).success


@given(seeds, dims, scales, shifts, st.sampled_from([0, 0.1]))
def test_maps_are_compatible_with_shifts_and_scalings(seed, dim, scale, shift, blur):
    """Discreteness changes nothing, and nor does blur: averaging commutes with both."""
    x = clouds(seed, 1, 37, dim)
    torch.testing.assert_close(
        embed(scale * x + shift, blur=blur), scale * embed(x, blur=blur) + shift / 24**0.5
    )


@given(seeds, dims, shifts)
def test_4_3_shifts_are_isometric_at_any_size(seed, dim, shift):
    """Discreteness changes nothing: every piece of a split point moves alike."""
    (x,) = clouds(seed, 1, 37, dim)
    assert lot(x, x + shift) == pytest.approx(abs(shift) * dim**0.5, abs=1e-9)


@given(seeds, dims, scales, shifts)
def test_4_3_scalings_are_isometric_unless_mass_splits(seed, dim, scale, shift):
    """With splitting, the averaged map has less spread than the cloud, so LOT falls short."""
    (x,) = clouds(seed, 1, 48, dim)
    assert lot(x[:24], scale * x[:24] + shift) == pytest.approx(
        w2(x[:24], scale * x[:24] + shift), abs=1e-7
    )
    assert lot(x, 2 * x + shift) < w2(x, 2 * x + shift)


@given(seeds, st.sampled_from([1, 2, 3, 6, 12, 24]))
def test_4_2_the_line_is_embedded_isometrically_by_monotone_maps(seed, size):
    """Isometry needs sizes that divide the reference's, so that no point splits. Order does not."""
    first, second = clouds(seed, 2, 37, 1)
    assert lot(first[:size], second[:24] ** 3) == pytest.approx(w2(first[:size], second[:24] ** 3))
    assert (embed(first[None]).diff() >= -1e-12).all()


@given(seeds, dims)
def test_4_1_lot_lies_between_w2_and_its_upper_bounds(seed, dim):
    """The lower bound needs unsplit points: averaging can bring two maps closer than W2."""
    mu, nu = clouds(seed, 2, 24, dim)
    sigma = references.gaussian(24, dim).points[0].double()

    def monge(source, target):
        return torch.tensor(linear_sum_assignment(torch.cdist(source, target).square())[1])

    detour = nu[monge(mu, nu)] - nu[monge(sigma, nu)[monge(mu, sigma)]]
    assert w2(mu, nu) - 1e-9 <= lot(mu, nu) <= w2(mu, nu) + detour.norm() / 24**0.5 + 1e-9
    assert lot(mu, nu) <= w2(mu, sigma) + w2(sigma, nu) + 1e-9


@given(seeds, scales, shifts)
def test_4_4_the_error_vanishes_with_the_perturbation(seed, scale, shift):
    """A discrete map jumps, so the error falls in steps, and is exactly zero below the last."""
    x, noise = clouds(seed, 2, 24, 2)
    for epsilon in (1, 0.1, 0.01, 1e-7):
        other = scale * (x + epsilon * noise) + shift
        error = lot(x, other) - w2(x, other)
        assert -1e-7 <= error <= 4 * scale * (epsilon + epsilon**0.5)
    assert error < 1e-7


@given(seeds)
def test_5_1_orbits_of_increasing_functions_on_a_line_are_separable(seed):
    """The orbits are under the convex set a x + b x^3 + c. Unsplit points keep them convex."""
    shapes = clouds(seed, 2, 24, 1)
    a, b, c = torch.rand(3, 80, 1, 1, dtype=torch.float64)
    assert separable(*(embed((a + 0.5) * x + b * x**3 + 9 * c) for x in shapes))


@given(seeds, st.sampled_from([0, 1e-3]))
def test_5_3_and_5_4_orbits_of_shifts_and_scalings_are_separable_even_if_perturbed(seed, epsilon):
    """Splitting keeps orbits convex, but they must differ in their averaged maps, as these do."""
    shapes = clouds(seed, 2, 37, 2) * torch.tensor([[[1, 0.5]], [[0.5, 1]]])
    moved = shapes[:, None] * (torch.rand(2, 150, 1, 1) * 3 + 0.5) + 5 * torch.randn(2, 150, 1, 2)
    first, second = (embed(x + epsilon * torch.randn_like(x), size=12) for x in moved)
    assert separable(first, second)
    assert not separable(
        torch.cat([first[::2], second[::2]]), torch.cat([first[1::2], second[1::2]])
    )
