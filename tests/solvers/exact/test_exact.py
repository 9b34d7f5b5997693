import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracles import pot_cost, pot_maps, support
from torch_lot import LOTEmbedding, Measures, references, wasserstein_distance
from torch_lot.solvers.exact.matching import Matcher

POINTS = {
    "generic": lambda n, d: torch.randn(n, d, dtype=torch.float64),
    "lattice": lambda n, d: torch.randint(5, (n, d)).double(),
    "duplicates": lambda n, d: torch.randn(3, d, dtype=torch.float64)[torch.randint(3, (n,))],
}
WEIGHTS = {
    "equal": lambda n: torch.ones(n),
    "whole": lambda n: torch.randint(1, 4, (n,)),
    "twelve orders": lambda n: 10 ** (-12 * torch.rand(n, dtype=torch.float64)),
}


@st.composite
def pairs(draw):
    torch.manual_seed(draw(st.integers(0, 2**20)))
    dim, sizes = draw(st.sampled_from([1, 2, 3, 20])), st.sampled_from([1, 2, 16, 33, 64, 200])
    points, weights = (st.sampled_from(list(kinds.values())) for kinds in (POINTS, WEIGHTS))
    return [
        Measures(draw(points)(n, dim)[None], draw(weights)(n)[None])
        for n in (draw(sizes), draw(sizes))
    ]


@settings(max_examples=300)
@given(pairs())
def test_costs_match_pot_on_degenerate_problems(pair):
    expected = pytest.approx(pot_cost(*map(support, pair)), rel=1e-8, abs=1e-13)
    assert wasserstein_distance(*pair).square().item() == expected
    result = LOTEmbedding(pair[1], blur=0).transport(pair[0])
    assert result.cost.item() == expected
    torch.testing.assert_close(result.plan[0, 0].sum(1), pair[0].weights[0], atol=1e-14, rtol=1e-9)
    torch.testing.assert_close(result.plan[0, 0].sum(0), pair[1].weights[0], atol=1e-14, rtol=1e-9)


@settings(max_examples=60)
@given(pairs())
def test_a_solve_from_the_last_tree_is_optimal_too(pair):
    matcher = Matcher(pair[0].storage, pair[1].weights[0])
    for noise in (0, 0.01, 1):
        points = pair[1].points + noise * torch.randn_like(pair[1].points)
        expected = pot_cost(support(pair[0]), support(Measures(points, pair[1].weights)))
        assert matcher.cost(matcher.match(points), points).item() == pytest.approx(
            expected, abs=1e-9
        )


def test_grid_to_grid_costs_match_pot():
    first, second = references.grid((30, 30)).to(torch.float64), references.grid((12, 25))
    expected = pot_cost(support(first), support(second))
    assert wasserstein_distance(first, second).square().item() == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("count", "size", "dim"), [(3000, 64, 3), (40, 300, 2), (150, 150, 7), (256, 50, 1)]
)
def test_unique_maps_match_pot(count, size, dim):
    x = Measures(torch.randn(2, count, dim, dtype=torch.float64), torch.rand(2, count))
    reference = references.gaussian(size, dim)
    maps = LOTEmbedding(reference, blur=0).transport(x).maps[:, 0]
    torch.testing.assert_close(maps, pot_maps(x, reference, 0), atol=1e-9, rtol=0)


@pytest.mark.parametrize("side", [6, 8])
def test_ties_do_not_depend_on_place_scale_or_order(mnist, side):
    layer = LOTEmbedding(references.grid((side, side)), blur=0)
    images = torch.nn.functional.pad(mnist[0][:20], [4] * 4) / 255
    expected = layer.transport(images).maps
    moved = layer.transport(images.roll((3, -2), (2, 3))).maps
    torch.testing.assert_close(moved - torch.tensor([3, -2]) * 2 / 36, expected)
    order, cloud = torch.randperm(36 * 36), Measures.from_images(images).to(torch.float64)
    shuffled = layer.transport(cloud.points[:, order] * 3.7, cloud.weights[:, order]).maps
    torch.testing.assert_close((shuffled / 3.7).float(), expected)


def test_a_problem_past_the_size_limit_is_refused():
    huge = torch.zeros(1, 1, 2).expand(1, 2_000_000, 2)
    with pytest.raises(ValueError, match=r"blur=0.*limit of 536,870,912"):
        LOTEmbedding(references.gaussian(1000), blur=0)(huge)
    with pytest.raises(ValueError, match="limit"):
        wasserstein_distance(huge, huge)


def test_distances_of_ragged_rows_images_and_one_against_many(mnist):
    clouds = Measures.from_list([torch.randn(n, 2) for n in (3, 500, 40, 41)])
    digits = Measures.from_images(mnist[0][:4])
    for first, second in ((clouds, digits), (digits, digits[[1, 2, 3, 0]]), (clouds[2], digits)):
        expected = [
            pot_cost(support(first, k % len(first)), support(second, k)) ** 0.5 for k in range(4)
        ]
        assert wasserstein_distance(first, second).tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dim", [1, 2])
def test_the_distance_is_a_loss_for_both_sides_even_at_zero(dim):
    first, second = (
        torch.randn(2, n, dim, dtype=torch.float64, requires_grad=True) for n in (5, 8)
    )
    assert torch.autograd.gradcheck(wasserstein_distance, (first, second))
    distance = wasserstein_distance(first, first.detach().flip(1))
    distance.sum().backward()
    assert not distance.any()
    assert not first.grad.any()


def test_distances_refuse_bad_input():
    x = torch.randn(3, 5, 2)
    with pytest.raises(ValueError, match="row by row"):
        wasserstein_distance(x, x[:2])
    with pytest.raises(ValueError, match="second batch's sample 0 is empty"):
        wasserstein_distance(x, torch.zeros(3, 1, 4, 4))


@pytest.mark.parametrize("dim", [1, 2, 5])
@pytest.mark.parametrize(("near", "far", "place"), [(60, 1, 1e9), (60, 1, 1e30), (20, 20, 1e9)])
def test_far_points_on_both_sides_leave_the_optimum(near, far, place, dim):
    """The far points pair off among themselves, so the cost is that of the two parts."""
    bulks, tails = torch.rand(2, near, dim).double(), torch.rand(2, far, dim).double() + place
    x, y = (
        torch.cat(side)[None, torch.randperm(near + far)] for side in zip(bulks, tails, strict=True)
    )
    parts = [
        pot_cost(support(Measures(z), 0), support(Measures(z), 1)) for z in (bulks, tails - place)
    ]
    expected = pytest.approx((near * parts[0] + far * parts[1]) / (near + far), rel=1e-9)
    assert wasserstein_distance(x, y).square().item() == expected
    weights, order = torch.rand(1, near + far).double(), torch.randperm(near + far)
    assert wasserstein_distance(Measures(x, weights), Measures(x[:, order], weights[:, order])) == 0
    if far == 1:
        assert LOTEmbedding(y, blur=0).transport(x).cost.item() == expected


@pytest.mark.parametrize("dim", [1, 2])
def test_a_far_point_does_not_change_the_other_exact_maps(dim):
    x, layer = torch.rand(8, 61, dim).double(), LOTEmbedding(references.gaussian(20, dim), blur=0)
    x[:, 0] = -1e3
    expected = layer.transport(x).maps
    x[:, 0] = -1e25
    near = expected > -1
    torch.testing.assert_close(layer.transport(x).maps[near], expected[near])
