import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_lot import LOTEmbedding, Measures, references, wasserstein_distance
from torch_lot.measures.blocks import blocks


def test_every_form_of_a_ragged_batch_agrees():
    clouds = [torch.randn(n, 2) for n in (5, 90, 17)]
    weights = [torch.rand(len(cloud)) for cloud in clouds]
    layer = LOTEmbedding(references.gaussian(9), log_mass=True, tol=1e-4)
    listed = Measures.from_list(clouds, weights)
    expected = torch.cat([layer(x[None], w[None]) for x, w in zip(clouds, weights, strict=True)])
    order, index = torch.randperm(112), torch.arange(3).repeat_interleave(torch.tensor([5, 90, 17]))
    for features in (
        layer(listed),
        layer(clouds, weights),
        layer(torch.cat(clouds)[order], torch.cat(weights)[order], index=index[order]),
        layer(listed.points, listed.weights * listed.mass[:, None], mask=listed.mask),
        layer(Measures.cat(list(listed))),
    ):
        torch.testing.assert_close(features, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "index", [1, -1, slice(1, None), [2, 0, 2], torch.tensor([True, False, True]), slice(0, 0)]
)
@pytest.mark.parametrize("form", ["dense", "ragged", "images"])
def test_indexing_selects_rows(form, index):
    measures = {
        "dense": Measures(torch.randn(3, 4, 2), mask=torch.arange(4) <= torch.arange(3)[:, None]),
        "ragged": Measures.from_list([torch.randn(n, 2) for n in (2, 4, 3)]),
        "images": Measures.from_images(torch.rand(3, 1, 2, 2)),
    }[form]
    chosen, rows = measures[index], torch.arange(3)[index].view(-1)
    assert len(chosen) == len(rows)
    for view in ("points", "weights", "mask"):
        found = getattr(chosen, view)
        assert torch.equal(found, getattr(measures, view)[rows, : found.shape[1]])


def test_spacing_is_the_physical_step():
    points = Measures.from_images(torch.ones(1, 1, 2, 3), spacing=(10, 0.5)).points[0]
    assert points.tolist() == [[row, column] for row in (-5, 5) for column in (-0.5, 0, 0.5)]


def test_one_large_cloud_does_not_pad_the_small_ones():
    measures = Measures.from_list([torch.randn(30_000, 3)] + [torch.randn(50, 3)] * 200)
    assert sum(block.weights.numel() for block in blocks(measures.storage, 16)) == 40_000


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.rand(4, 28, 28), {}, r"\(4, 28, 28\).*\(9, 2\).*\(B, 1, H, W\).*x\[:, None\]"),
        (torch.rand(1, 28, 28), {}, r"x\[None\] if this is one image"),
        (torch.rand(4, 32, 7, 7), {}, r"x.flatten\(2\).mT and a 32-D reference if this is a feat"),
        (torch.rand(4, 8, 8, 3), {}, "and channels=3 if the channels come last"),
        (torch.rand(4, 2, 50), {}, r"x\.mT"),
        (torch.rand(4, 8, 8, 1), {}, "channels come last"),
        (torch.rand(4, 3, 8, 8), {}, r"\(4, 3, 8, 8\).*\(9, 2\).*channels=3"),
        (torch.rand(4, 50, 3), {}, r"\(4, 50, 3\).*\(9, 2\).*\(B, N, 2\).*3-D reference"),
        (torch.ones(4, 28, 28, dtype=torch.uint8), {}, r"channel axis.*\.float\(\)"),
        (torch.rand(50, 2), {}, r"\(50, 2\).*x\[None\]"),
        (torch.rand(4, 5, 2), {"weights": torch.ones(4, 6)}, r"\(4, 6\).*\(4, 5, 2\)"),
        (torch.rand(4, 5, 2), {"mask": torch.rand(4, 5)}, "boolean"),
        (
            torch.rand(4, 1, 5, 5),
            {"weights": torch.ones(4, 25)},
            "weights cannot be given with images",
        ),
        (torch.rand(3, 2), {"index": torch.tensor([0, 1, 2]), "batch_size": 2}, r"\[0, 2\)"),
        (torch.rand(3, 2), {"index": torch.tensor([0, -1, 1])}, "from -1 to 1"),
        ([torch.rand(3, 2), torch.rand(3, 3)], {}, r"Sample 1 has shape \(3, 3\)"),
    ],
)
def test_bad_shapes_are_refused_with_the_form_that_works(x, options, message):
    with pytest.raises(ValueError, match=message):
        LOTEmbedding(references.gaussian(9))(x, **options)


@given(
    st.integers(0, 999),
    st.sampled_from([(40,), (20, 33), (1, 9), (6, 7, 8)]),
    st.sampled_from([0.3, 1e3]),
)
def test_drawing_keeps_mass_even_outside_the_frame(seed, grid, spread):
    torch.manual_seed(seed)
    images = Measures.from_list(
        [spread * torch.randn(n, len(grid)) for n in (1, 2, 300)]
    ).to_images(grid)
    assert images.shape == (3, 1, *grid)
    assert images.min() >= 0
    torch.testing.assert_close(images.flatten(1).sum(1), torch.ones(3))


def test_drawing_keeps_the_mean_in_the_frame_of_images():
    cloud = Measures(torch.rand(1, 50, 2) * torch.tensor([6, 2]) - 1)
    drawn = Measures.from_images(
        cloud.to_images((40, 30), spacing=(0.5, 0.25)), spacing=(0.5, 0.25)
    )
    torch.testing.assert_close(
        drawn.weights @ drawn.points[0], cloud.points.mean(1), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("side", [64, 256])
def test_points_along_a_line_are_drawn_as_a_stroke(side):
    line = torch.stack([torch.zeros(30), torch.linspace(-0.8, 0.8, 30)], 1)
    ridge = Measures(line[None]).to_images((side, side))[0, 0, side // 2, side // 4 : -side // 4]
    assert ridge.min() > 0.95 * ridge.max()


def test_drawing_ignores_autocast():
    measures = Measures(torch.rand(2, 9, 2))
    with torch.autocast("cpu"):
        drawn = measures.to_images((9, 9))
    assert torch.equal(drawn, measures.to_images((9, 9)))


def test_drawing_is_differentiable():
    points, weights = (
        torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 6, 2), (2, 6))
    )
    assert torch.autograd.gradcheck(
        lambda x, w: Measures(x / 9, w).to_images((40, 30)),
        (points, weights),
        fast_mode=True,
        check_forward_ad=True,
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32, torch.uint64])
def test_wide_integers_keep_their_last_digits(dtype):
    times = 1_700_000_000 + torch.randint(1000, (1, 30, 1))
    pair, layer = torch.cat([times, times + 7]).to(dtype), LOTEmbedding(references.gaussian(9, 1))
    for z in (
        layer(pair),
        layer(list(pair)),
        layer(pair.view(60, 1), index=torch.arange(60) // 30),
    ):
        assert (z[0] - z[1]).norm().item() == pytest.approx(7)
    assert wasserstein_distance(pair[:1], pair[1:]).item() == pytest.approx(7)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.int64])
def test_deep_integer_images_are_as_floats(dtype):
    images, layer = torch.randint(2**16, (3, 1, 6, 6)), LOTEmbedding(references.gaussian(9))
    torch.testing.assert_close(layer(images.to(dtype)), layer(images.float()), atol=1e-4, rtol=0)
    assert references.kmeans(images.to(dtype), 4).points.isfinite().all()


def test_negative_pixels_name_their_likely_cause(mnist):
    layer = LOTEmbedding(references.gaussian(9))
    resized = torch.nn.functional.interpolate(mnist[0][:2] / 255, 40, mode="bicubic")
    with pytest.raises(ValueError, match=r"bicubic.*clamp_min\(0\)"):
        layer(resized)
    with pytest.raises(ValueError, match=r"signed signal.*signed=True"):
        layer(torch.randn(2, 1, 8, 8))


def test_a_feature_map_is_not_told_to_be_a_grid_of_its_channels():
    with pytest.raises(ValueError, match=r"Give clouds \(B, N, 32\); or use x.flatten\(2\).mT if"):
        LOTEmbedding(references.gaussian(9, 32))(torch.rand(4, 32, 7, 7))


def test_joined_signed_inverses_keep_their_signs_and_sums():
    images, parts = torch.randn(3, 1, 8, 8), []
    for size, rows in ((9, slice(2)), (14, slice(2, 3))):
        layer = LOTEmbedding(references.gaussian(size), signed=True)
        parts.append(layer.inverse(layer(images[rows])))
    joined = Measures.cat(parts)
    torch.testing.assert_close(joined.weights.sum(1), images.sum((1, 2, 3)), atol=1e-4, rtol=0)
    expected = torch.cat([part.to_images((8, 8), width=0.2) for part in parts])
    torch.testing.assert_close(joined.to_images((8, 8), width=0.2), expected)
    torch.testing.assert_close(joined[1:].to_images((8, 8), width=0.2), expected[1:])
    with pytest.raises(ValueError, match="signed and unsigned"):
        Measures.cat([parts[0], Measures(torch.randn(1, 4, 2))])
