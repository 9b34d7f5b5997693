import pytest
import torch

from torch_lot import LOTEmbedding, Measures, references
from torch_lot.functional import lot_embedding
from torch_lot.solvers.entropic import laplacian, tiles
from torch_lot.solvers.entropic.cpu import direct


def leaves(*shapes):
    return [(torch.rand(shape, dtype=torch.float64) + 0.1).requires_grad_() for shape in shapes]


def precise(x, reference, weights=None, **options):
    return lot_embedding(x, reference, weights, blur=0.4, tol=1e-13, **options)


def test_gradcheck_of_points_weights_and_references(entropic):
    def embed(x, weights, reference):
        backend = entropic.layer().settings.backend
        return entropic.call(precise, x, reference, weights, backend=backend, log_mass=True)

    inputs = leaves((2, 6, 2), (2, 6), (2, 4, 2))
    assert torch.autograd.gradcheck(
        embed, inputs, fast_mode=entropic.name != "fused", nondet_tol=1e-9
    )


def test_gradcheck_of_pixels_in_several_channels():
    assert torch.autograd.gradcheck(
        lambda x, y: precise(x, y, channels=2), leaves((2, 2, 3, 4), (5, 2))
    )


def test_gradcheck_of_ragged_rows_and_their_costs():
    index = torch.tensor([1, 0, 1, 1, 0, 1, 2, 0])
    layer = LOTEmbedding(references.gaussian(4), blur=0.4, tol=1e-13)

    def solve(x, weights):
        result = layer.transport(x, weights, index=index)
        return result.maps[:2], result.cost[:2]

    assert torch.autograd.gradcheck(solve, leaves((8, 2), (8,)))


def test_conjugate_gradients_on_streamed_tiles_match_cholesky(monkeypatch):
    inputs, direction = leaves((2, 200, 2), (12, 2), (2, 200)), torch.randn(2, 24).double()
    expected = torch.autograd.grad(precise(*inputs), inputs, direction)
    monkeypatch.setitem(laplacian.LARGEST_FACTORED, torch.float64, 0)
    monkeypatch.setattr(direct, "LARGEST_LINKED", 0)
    widths, scores = [], tiles.Tiles.scores

    def watched(self, part):
        tile = scores(self, part)
        widths.append((len(tile), tile.shape[2]))
        return tile

    monkeypatch.setattr(tiles.Tiles, "scores", watched)
    monkeypatch.setattr(tiles, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(tiles, "tile_entries", lambda device: 1)
    torch.testing.assert_close(torch.autograd.grad(precise(*inputs), inputs, direction), expected)
    assert set(widths) == {(1, 64), (1, 8)}  # a row at a time, in tiles


def unrolled(x, y, a, iterations=1500):
    """The embedding by plain Sinkhorn iterations, for autograd to differentiate."""

    def unit(points, weights):
        centred = points - weights @ points
        return centred / (weights @ centred.norm(dim=1))

    a, b = a / a.sum(), torch.full_like(y[:, 0], 1 / len(y))
    scores = unit(x, a) @ unit(y, b).T / 0.1**2 - unit(y, b).square().sum(1) / 2 / 0.1**2
    kernel, v = scores.softmax(1), b
    for _ in range(iterations):
        v = b / ((a / (kernel @ v)) @ kernel)
    plan = (a / (kernel @ v))[:, None] * kernel * v
    return (plan.T @ x / b.sqrt()[:, None]).flatten()


@pytest.mark.parametrize(("count", "size", "dim"), [(100, 30, 2), (256, 64, 32), (300, 40, 3)])
def test_default_gradients_are_within_two_percent(entropic, count, size, dim):
    inputs = [
        torch.randn(count, dim),
        references.gaussian(size, dim).points[0],
        torch.rand(count) + 0.1,
    ]
    direction = torch.randn(size * dim)
    double = [each.double().requires_grad_() for each in inputs]
    expected = torch.autograd.grad(unrolled(*double), double, direction.double())
    x, y, a = (each.clone().requires_grad_() for each in inputs)
    features = entropic.call(
        lot_embedding, x[None], y, a[None], backend=entropic.layer().settings.backend
    )
    for found, true in zip(
        torch.autograd.grad(features[0].cpu(), (x, y, a), direction), expected, strict=True
    ):
        assert (found - true).norm() < 0.02 * true.norm()


def test_a_pixel_at_zero_gets_its_one_sided_derivative():
    image, reference = leaves((1, 1, 4, 4))[0].detach(), references.gaussian(5)
    image[0, 0, 0, 1] = 0
    direction, nudged = torch.randn(10, dtype=torch.float64), image.clone()
    nudged[0, 0, 0, 1] = 1e-7
    expected = (precise(nudged, reference) - precise(image, reference)) @ direction / 1e-7
    (precise(image.requires_grad_(), reference) @ direction).backward()
    assert image.grad[0, 0, 0, 1].item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("dim", [1, 3])
def test_exact_gradients_reach_the_points(dim):
    layer, weights = LOTEmbedding(references.gaussian(4, dim), blur=0), torch.rand(2, 7)
    assert torch.autograd.gradcheck(lambda x: layer(x, weights), leaves((2, 7, dim)))


def test_other_exact_gradients_are_refused_by_name():
    reference = references.gaussian(4)
    with pytest.raises(ValueError, match="blur"):
        LOTEmbedding(reference, blur=0, learnable=True)
    with pytest.raises(ValueError, match="blur"):
        LOTEmbedding(reference, blur=0)(torch.rand(1, 1, 4, 4, requires_grad=True))
    with pytest.raises(ValueError, match="reference's weights"):
        lot_embedding(torch.rand(1, 5, 2), Measures(reference.points, leaves((1, 4))[0]), blur=0)
