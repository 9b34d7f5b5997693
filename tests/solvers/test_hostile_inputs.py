"""Inputs that break transport layers, on every back end and with ``blur=0``."""

import pytest
import torch

from tests.oracles import map_error, pot_maps
from torch_lot import LOTEmbedding, Measures, references


@pytest.fixture
def x():
    return torch.randn(2, 50, 2)


def assert_same(maps, expected, x):
    assert map_error(maps, expected, Measures(x)) < 0.004


def gradients(solver, x, weights=None, **options):
    """The maps, and a random loss's gradients for the points and, unless exact, the weights."""
    weights = torch.ones(x.shape[:2]) if weights is None else weights
    inputs = [x.clone().requires_grad_(), weights.clone().requires_grad_(not solver.exact)]
    maps = solver.maps(*inputs, **options)
    found = torch.autograd.grad(maps, inputs[: 1 + (not solver.exact)], torch.randn_like(maps))
    assert all(each.isfinite().all() for each in found)
    return maps.detach(), found


@pytest.mark.parametrize("filler", [0.0, 1e9, torch.nan])
def test_masked_points_do_not_exist(solver, x, filler):
    padded = torch.cat([x, torch.full((2, 14, 2), filler)], 1)
    mask = (torch.arange(64) < 50).expand(2, -1)
    maps, found = gradients(solver, padded, torch.where(mask, 1.0, filler), mask=mask)
    assert_same(maps, solver.maps(x), x)
    assert all(each[:, :50].any() and not each[:, 50:].any() for each in found)


def test_batch_mates_do_not_matter(solver, x):
    together = solver.maps(torch.stack([x[0], x[1] ** 3 * 1e6]))
    assert_same(together[:1], solver.maps(x[:1]), x[:1])


def test_zero_weights_are_as_dropped_points(solver, x):
    weights = (torch.arange(50) % 2).float().expand(2, -1)
    x[:, 0] = 1e9
    assert_same(gradients(solver, x, weights)[0], solver.maps(x[:, 1::2]), x[:, 1::2])


def test_a_weightless_reference_point_has_zero_features(solver, x):
    points = torch.cat([torch.full((1, 1, 2), 1e6), references.gaussian(20).points], 1)
    reference = Measures(points, (torch.arange(21) > 0)[None].float())
    features = solver.call(solver.layer(reference), x).cpu()
    assert not features[:, :2].any()
    assert_same(features[:, 2:].view(2, 20, 2) * 20**0.5, solver.maps(x), x)
    gradients(solver, x, reference=reference)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_mass_is_normalised(solver, x, factor):
    weights = torch.rand(2, 50) + 0.1
    assert_same(gradients(solver, x, weights * factor)[0], solver.maps(x, weights), x)


def test_uint8_images_are_as_floats(solver, mnist):
    images = mnist[0][:2]
    assert (
        map_error(solver.maps(images), solver.maps(images / 255), Measures.from_images(images))
        < 0.004
    )


@pytest.mark.parametrize("copies", [1, 50])
def test_everything_maps_to_a_lone_point(solver, copies):
    maps, _ = gradients(solver, torch.tensor([3.0, 4.0]).repeat(2, copies, 1))
    torch.testing.assert_close(maps, torch.tensor([3.0, 4.0]).expand_as(maps))


@pytest.mark.parametrize("size", [1, 20])
def test_a_flat_cloud_keeps_its_mean(solver, x, size):
    line = x[..., :1] * torch.tensor([1.0, 2.0]) + 1
    maps, _ = gradients(solver, line, reference=references.gaussian(size))
    torch.testing.assert_close(maps.mean(1), line.mean(1), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("shift", "dtype"), [(1e4, torch.float32), (1e9, torch.float64)])
def test_a_far_cloud_has_the_shifted_map(solver, x, shift, dtype):
    far = x.to(dtype) + shift
    assert_same(solver.maps(far) - shift, solver.maps(far - shift), x)


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_units_scale_the_embedding(solver, x, unit):
    assert_same(gradients(solver, x * unit)[0] / unit, solver.maps(x), x)


@pytest.mark.parametrize(("count", "far"), [(5001, 1e4), (5001, 1e6), (5001, 1e9), (300, 1e30)])
def test_an_outlier_does_not_blur_the_rest(entropic, count, far):
    x, reference = torch.randn(1, count, 2), references.gaussian(70)
    x[0, 0] = 1e4 / 2**0.5
    exact = pot_maps(Measures(x), reference, 0)  # further out, only one point's map differs
    x[0, 0] = far / 2**0.5
    maps = entropic.maps(x, reference=reference)
    assert (maps - exact).norm(dim=2).median() < 0.05
    assert maps.double().mean().item() == pytest.approx(x.double().mean().item(), rel=0.02)


def test_sentinels_of_several_sizes_leave_their_batch_mates_alone(solver):
    x = torch.randn(2, 200, 2)
    alone = solver.maps(x)
    x[0, :3] = torch.tensor([[1e20, 0], [0, -1e9], [-9999, -9999]])
    maps = solver.maps(x)
    torch.testing.assert_close(maps[1], alone[1])
    assert (maps[0] - alone[0]).norm(dim=1).median() < 0.2


def test_heavy_tails_converge(solver):
    x = torch.empty(2, 200, 2).cauchy_()
    converged = LOTEmbedding(references.gaussian(20), blur=0 if solver.exact else 0.1, tol=1e-9)
    assert_same(gradients(solver, x)[0], converged.transport(x.double()).maps[:, 0], x)


def test_tight_clusters_in_other_shares_converge(solver):
    corners = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    x = corners[[0] * 61 + [1] * 28 + [2] * 11] + 0.01 * torch.randn(2, 100, 2)
    reference = Measures((corners.repeat(7, 1) + 0.01 * torch.randn(21, 2))[None])
    maps, _ = gradients(solver, x, reference=reference)
    assert (
        map_error(maps, pot_maps(Measures(x), reference, 0 if solver.exact else 0.1), Measures(x))
        < 0.01
    )


def test_a_small_blur_converges_nearer_to_exact(entropic, mnist):
    x = Measures.from_images(mnist[0][:2])
    exact = pot_maps(x, references.gaussian(20), 0)
    assert (
        map_error(entropic.maps(x, blur=0.01), exact, x) < map_error(entropic.maps(x), exact, x) / 2
    )


def test_precision_follows_the_points(solver, x):
    weights = torch.rand(2, 50, dtype=torch.float64)
    maps, _ = gradients(
        solver,
        x,
        weights * 1e-100 if solver.exact else weights,
        reference=references.gaussian(20).to(torch.float64),
    )
    assert maps.dtype == torch.float32
    assert_same(maps, solver.maps(x, weights.float()), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_are_solved_in_float32(solver, x, dtype):
    expected = solver.maps(x.to(dtype).float())
    with torch.autocast(solver.device, dtype):
        maps, found = gradients(solver, x.to(dtype))
    assert (maps.dtype, found[0].dtype) == (torch.float32, dtype)
    torch.testing.assert_close(maps, expected)


def test_reduced_matmul_precision_does_not_reach_the_scores(solver):
    x = torch.randn(2, 200, 32)
    expected = solver.maps(x, reference=references.gaussian(32, 32))
    torch.set_float32_matmul_precision("medium")
    try:
        torch.testing.assert_close(solver.maps(x, reference=references.gaussian(32, 32)), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_memory_layout_does_not_matter_and_input_is_untouched(solver, x):
    expected = solver.maps(x)
    for view in (x.mT.contiguous().mT, x.repeat_interleave(2, 1)[:, ::2]):
        weights = torch.ones(1, 1).expand(2, 50)
        torch.testing.assert_close(solver.maps(view, weights), expected)
        assert torch.equal(view, x)
        assert (weights == 1).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_grad_mode_is_left_as_it_was(solver, x, mode):
    with mode():
        before = torch.is_grad_enabled()
        solver.maps(x)
        assert torch.is_grad_enabled() == before
        with pytest.raises(ValueError, match="not finite"):
            solver.maps(x * torch.nan)
        assert torch.is_grad_enabled() == before


@pytest.mark.parametrize("grid", [(20, 33), (1, 40), (4, 5, 6), (40,)])
def test_one_lit_pixel_lies_where_the_convention_puts_it(solver, grid):
    images, place = torch.zeros(2, 1, *grid), [count // 3 for count in grid]
    images[(..., *place)] = 1
    expected = torch.tensor(
        [(i + 0.5 - n / 2) * 2 / max(grid) for i, n in zip(place, grid, strict=True)]
    )
    maps = solver.maps(Measures.from_images(images), reference=references.gaussian(5, len(grid)))
    torch.testing.assert_close(maps, expected.expand_as(maps))


@pytest.mark.parametrize("shape", [(0, 50, 2), (0, 1, 8, 8)])
def test_an_empty_batch_has_no_rows(solver, shape):
    assert solver.call(solver.layer(log_mass=True), torch.zeros(shape)).shape == (0, 41)


EMPTIES = {
    "blank image": lambda: (
        torch.rand(3, 1, 6, 6) * torch.tensor([1, 0, 1]).view(3, 1, 1, 1),
        {},
        1,
    ),
    "all masked": lambda: (
        torch.randn(3, 9, 2),
        {"mask": (torch.arange(3) != 1)[:, None].repeat(1, 9)},
        1,
    ),
    "skipped graph": lambda: (torch.randn(8, 2), {"index": torch.tensor([0, 2] * 4)}, 1),
    "last graph": lambda: (
        torch.randn(8, 2),
        {"index": torch.tensor([0, 1] * 4), "batch_size": 3},
        2,
    ),
    "empty cloud": lambda: ([torch.randn(4, 2), torch.zeros(0, 2), torch.randn(5, 2)], {}, 1),
}


@pytest.mark.parametrize("kind", EMPTIES)
def test_an_empty_measure_is_refused_or_zero(solver, kind):
    x, options, row = EMPTIES[kind]()
    with pytest.raises(ValueError, match=f"Sample {row} is empty.*on_empty"):
        solver.call(solver.layer(), x, **options)
    layer = solver.layer(on_empty="zeros", learnable=not solver.exact, log_mass=True)
    features = solver.call(layer, x, **options)
    assert features.any(1).tolist() == [k != row for k in range(3)]
    if not solver.exact:
        features.square().sum().backward()
        assert layer.reference_points.grad.isfinite().all()


@pytest.mark.parametrize("shape", [(2, 0, 2), (2, 5, 2)])
def test_a_batch_of_nothing_but_empty_measures_is_zero(solver, shape):
    x = torch.zeros(shape)
    assert not solver.maps(x, torch.zeros(shape[:2]), on_empty="zeros").any()


def test_negative_mass_names_normalize(solver):
    images = torch.rand(3, 1, 6, 6)
    images[1] -= 0.5
    with pytest.raises(ValueError, match=r"Sample 1 .*negative.*Normalize"):
        solver.maps(images, on_empty="zeros")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["point", "weight"])
def test_what_is_not_finite_names_the_sample(solver, x, bad, where):
    weights = torch.ones(2, 50)
    (x if where == "point" else weights)[1, 7] = bad
    with pytest.raises(ValueError, match=f"Sample 1 has a {where}.*not finite"):
        solver.maps(x, weights)


def test_a_reference_that_training_ruined_is_named(entropic, x):
    layer = entropic.layer(learnable=True)
    layer.reference_points.data[0, 3] = torch.nan
    with pytest.raises(ValueError, match=r"Reference 0 .*not finite"):
        entropic.call(layer, x)


@pytest.mark.parametrize("jitter", [1e-4, 1e-6])
def test_many_outliers_are_transported_among_themselves_as_they_lie(entropic, jitter):
    x = torch.randn(2, 128, 2)
    x[:, :116] *= jitter
    assert_same(entropic.maps(x), pot_maps(Measures(x), references.gaussian(20), 0), x)
