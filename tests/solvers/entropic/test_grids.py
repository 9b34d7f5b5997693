"""The grid solver is held to the point solver in float64, which the other suites hold to POT."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.phantoms import phantom
from torch_lot import ConvergenceWarning, LOTEmbedding, Measures, references
from torch_lot.functional import lot_embedding
from torch_lot.measures import lattice
from torch_lot.measures.lattice import Lattice
from torch_lot.solvers.entropic.grids import kernel, placing, solving, sweeps, windows
from torch_lot.solvers.entropic.grids.image import Image


@pytest.fixture
def solved(monkeypatch):
    """Send small grids to the grid solver too, and note the targets that it gets."""
    calls, solve = [], solving.solve
    monkeypatch.setattr(placing, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(placing, "FEWEST_PAIRS_BACK", 1)
    monkeypatch.setattr(solving, "solve", lambda *given: calls.append(given[0]) or solve(*given))
    return calls


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.floats(0.1, 30))
def test_the_compiled_sweep_is_the_dense_one(size, count, lines, steepness):
    generator = torch.Generator().manual_seed(size * count)
    logs, chance, *values = torch.randn(4, size, lines, generator=generator).double()
    logs = (steepness * logs.cumsum(0)).masked_fill(chance > 0.5, sweeps.NOTHING)
    given = logs, torch.stack(values), torch.arange(size).double(), torch.arange(count) * 0.7 - 5.0
    given = *given[:3], given[3].double()
    sums, means = sweeps.in_torch(*given)
    lit = sums > sweeps.NOTHING / 2
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 1e-4)):
        found = windows.sweep(*given, dtype)
        torch.testing.assert_close(found[0][lit], sums[lit], atol=tolerance, rtol=1e-12)
        assert (found[0][~lit] < sweeps.NOTHING / 2).all()
        torch.testing.assert_close(found[1][:, lit], means[:, lit], atol=tolerance, rtol=0)


def two_blobs(side, share):
    image = torch.zeros(side, side)
    image[2:18, 3:19], image[-18:-2, -17:-1] = share, 1 - share
    return image * (1 + torch.rand(side, side))


PROBLEMS = {
    "backgrounds": lambda: (phantom(36, 1.6, shift=0.1), phantom(34), {}),
    "shapes and spacings": lambda: (
        torch.rand(17, 40),
        torch.rand(26, 19) ** 3,
        {"spacing": (3, 1)},
    ),
    "volumes": lambda: (phantom(12, dim=3), torch.rand(7, 9, 8) + 0.1, {}),
    "separate parts": lambda: (two_blobs(44, 0.3), two_blobs(40, 0.6), {}),
    "few lit pixels": lambda: ((torch.rand(30, 30) < 0.03).float(), phantom(34), {}),
}


def results(image, reference, options, dtype, **settings):
    """The features, and their gradients by everything."""
    target = Measures.from_images(image.to(dtype)[None, None], **options)
    start = Measures.from_images(reference.to(dtype)[None, None])
    blur = torch.tensor(LOTEmbedding(start).blur, dtype=torch.float64, requires_grad=True)
    leaves = [x.clone().requires_grad_() for x in (target.points, target.weights, start.points)]
    weights = start.weights.requires_grad_(bool(reference.all()))
    features = lot_embedding(
        Measures(*leaves[:2]), Measures(leaves[2], weights), blur=blur, **settings
    )
    slope = torch.randn(features.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    leaves += [blur, *[weights] * weights.requires_grad]
    return features.detach(), *torch.autograd.grad(features, leaves, slope)


@pytest.mark.parametrize("form", ["compiled", "torch"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_maps_and_gradients_are_the_point_solvers(name, form, solved, monkeypatch):
    if form == "torch":
        monkeypatch.setattr(solving, "ALONE", 0)
        monkeypatch.setattr(kernel, "sweep", lambda *given: sweeps.in_torch(*given[:4]))
    problem = PROBLEMS[name]()
    found = results(*problem, torch.float32)
    expected = results(*problem, torch.float64, backend="fused", tol=1e-6)
    assert len(solved) == 1
    assert gap(found[0], expected[0]) < 1e-3
    assert max(map(gap, found[1:], expected[1:])) < 0.02


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_device_gives_what_the_cpu_does():
    found = []
    for device in ("cpu", "cuda"):
        layer = LOTEmbedding(Measures.from_images(phantom(96)[None, None])).to(device)
        image = phantom(96, 1.5)[None, None].to(device).requires_grad_()
        (features := layer(image)).square().sum().backward()
        found.append([features, image.grad, layer.inverse(features).to_images((96, 96))])
    assert all(gap(theirs.cpu(), own) < 0.01 for own, theirs in zip(*found, strict=True))


@pytest.mark.parametrize("blur", [0.02, 0.3, 3])
def test_any_blur_gives_the_point_solvers_plan(blur, solved):
    reference, image = Measures.from_images(phantom(34)[None, None]), phantom(30, 1.5)[None, None]
    grid, points = (
        LOTEmbedding(reference, blur=blur, backend=x).transport(image) for x in ("auto", "fused")
    )
    assert len(solved) == 1
    assert (grid.plan - points.plan).abs().sum() < 0.01


def test_a_mixed_batch_is_solved_row_by_row(solved):
    layer = LOTEmbedding(references.grid((21, 20)), on_empty="zeros")
    image = Measures.cat([Measures.from_images(phantom(30)[None, None])])
    cloud, blank = (
        Measures(torch.randn(1, 200, 2)),
        Measures(torch.ones(1, 5, 2), torch.zeros(1, 5)),
    )
    features = layer(Measures.cat([cloud, image, blank]))
    assert len(solved) == 1
    layer.backend = "fused"
    torch.testing.assert_close(
        features, layer(Measures.cat([cloud, image, blank])), atol=1e-4, rtol=0
    )


def test_a_bad_image_is_named_and_a_short_solve_warns(solved):
    layer, images = LOTEmbedding(references.grid((21, 20))), phantom(30).repeat(2, 1, 1, 1)
    images[1, 0, 3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"Sample 1 .*not finite"):
        layer(images)
    layer.max_iter = 2
    with pytest.warns(ConvergenceWarning):
        layer(images[:1])
    assert solved


def test_a_large_grid_takes_few_iterations_and_a_shift_is_found():
    image = phantom(256)[None, None]
    layer = LOTEmbedding(Measures.from_images(image))
    transport = layer.transport(torch.cat([image, image.roll(9, 2), phantom(256, 1.5)[None, None]]))
    shift = (transport.maps[1, 0] - transport.maps[0, 0])[image.flatten() > 0]
    torch.testing.assert_close(
        shift, torch.tensor([9 / 128, 0]).expand_as(shift), atol=2e-4, rtol=0
    )
    assert transport.converged.all()
    assert transport.iterations.max() < 100


def test_too_large_a_grid_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="at most 67,108,864 pixels"):
        references.template(torch.ones(1).expand(1, 1, 512, 512, 512))
    layer = LOTEmbedding(references.grid((130, 130)))
    monkeypatch.setattr(lattice, "MOST_CELLS", 200**2)
    with pytest.raises(ValueError, match="shrink the images"):
        layer(torch.ones(1, 1, 201, 200))


def hot_pixels():
    """Each holds nearly the same share of its image, so only weak links join them to the rest."""
    images = torch.stack([phantom(40, 1.5), phantom(40)])
    images[:, 1, 1] = images.sum((1, 2)) / torch.tensor([20, 20.0002])
    return images


@pytest.mark.parametrize(
    "make", [hot_pixels, lambda: torch.stack([phantom(40, 2, shift=0.3), phantom(40)]) + 1e-8]
)
def test_weak_links_and_faint_pixels_get_their_gradients(make, solved):
    image, reference = make()[:, None, None]
    found, slope = [], None
    for dtype, tol in ((torch.float64, 1e-8), (torch.float32, 1e-3)):
        layer, leaf = (
            LOTEmbedding(Measures.from_images(reference), tol=tol),
            image.to(dtype, copy=True),
        )
        features = layer(leaf.requires_grad_())
        slope = features.detach() if slope is None else slope.float()
        found += torch.autograd.grad(features, leaf, slope)
    assert gap(found[1], found[0]) < 0.002


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shapes", [((9, 9), (9, 9)), ((20, 37), (34, 6)), ((5, 3), (1, 40))])
def test_the_compiled_ascent_is_the_one_in_torch(shapes, dtype, monkeypatch):
    monkeypatch.setattr(solving, "ALONE", 0)

    def images(shape):
        weights = (torch.rand(3, *shape).double() - 0.2).relu()
        lattice = Lattice((-1.0, -1.0), tuple(2 / count for count in shape), shape)
        return Image(lattice, weights / weights.sum((1, 2), keepdim=True))

    sides = [images(shape) for shape in shapes]
    together = solving.solve(*sides, 0.1, dtype, 1e-4, 1000)
    counts = []
    for row in range(3):
        alone = solving.solve(*(Image(x, a[row]) for x, a in sides), 0.1, dtype, 1e-4, 1000)
        weights, gaps = sides[1].weights[row], together.potential[row] - alone.potential
        assert ((gaps - (gaps * weights).sum()).abs() * weights).sum() < 0.01
        counts.append(alone.iterations.item())
    assert together.error.max() <= 1e-4
    assert together.iterations.max() < 1.3 * max(counts)
