"""The CUDA kernels alone, against the dense float64 oracle, for every form of input."""

import pytest
import torch

from experiments.accuracy.oracle import Inputs, truth
from torch_lot import LOTEmbedding, LOTPool, Measures, references
from torch_lot.functional import lot_embedding

slow = pytest.mark.slow


def compute_oracle(clouds, weights, reference, blur, grad_features):
    """Return the features and the four gradients, for lists of clouds and ``R`` references."""
    points, reference_weights = reference.points.detach().cpu(), reference.weights.cpu()
    count = len(points)
    grad_maps = grad_features.cpu().double().view(len(clouds), *points.shape) / count**0.5
    features, grad_points, grad_weights = [], [], []
    grad_reference, grad_blur = torch.zeros_like(points).double(), 0
    for cloud, cloud_weights, row_grad in zip(clouds, weights, grad_maps, strict=True):
        target = cloud.cpu(), cloud_weights.cpu().double()
        results = [
            truth(Inputs(*target, y, b, torch.tensor(blur)), grad)
            for y, b, grad in zip(points, reference_weights, row_grad, strict=True)
        ]
        maps = torch.stack([result.maps for result in results])
        features.append((maps * (reference_weights[..., None] / count).sqrt()).flatten())
        grad_points.append(sum(result.gradients.points for result in results))
        grad_weights.append(sum(result.gradients.weights for result in results))
        grad_reference += torch.stack([result.gradients.reference_points for result in results])
        grad_blur += sum(result.gradients.blur for result in results)
    return torch.stack(features), grad_points, grad_weights, grad_reference, grad_blur


def assert_near(actual, expected, tolerance=0.01):
    expected = torch.cat([x.flatten() for x in expected]) if type(expected) is list else expected
    difference = actual.detach().cpu().double().flatten() - expected.flatten()
    assert difference.norm() <= tolerance * expected.norm()


def make_reference(size, dim, count=1):
    return Measures(torch.randn(count, size, dim), torch.rand(count, size) + 0.3)


def check_clouds(device, x, weights, reference, blur, sizes=None, needs_weights=True):
    """Compare the features and gradients of dense clouds, or of ragged ones with ``sizes``."""
    tensors = x, weights, reference.points, torch.tensor(blur, dtype=torch.float64)
    x, weights, y, blur_leaf = (tensor.to(device).requires_grad_() for tensor in tensors)
    options = {}
    if sizes is not None:
        index = torch.repeat_interleave(torch.tensor(sizes))
        options = {"index": index.to(device), "batch_size": len(sizes)}
    features = lot_embedding(
        x,
        Measures(y, reference.weights.to(device)),
        weights if needs_weights else weights.detach(),
        blur=blur_leaf,
        backend="fused",
        **options,
    )
    grad_features = torch.randn_like(features)
    features.backward(grad_features)
    rows = [
        list(tensor.detach().split(sizes) if sizes else tensor.detach()) for tensor in (x, weights)
    ]
    expected = compute_oracle(*rows, reference, blur, grad_features)
    actual = features, x.grad, weights.grad, y.grad, blur_leaf.grad
    for number, (value, expected_value) in enumerate(zip(actual, expected, strict=True)):
        if needs_weights or number != 2:
            assert_near(value, expected_value)


@pytest.mark.parametrize(
    ("count", "size", "dim", "needs_weights"),
    [
        (70, 9, 2, True),
        pytest.param(70, 9, 80, False, marks=slow),
        pytest.param(70, 9, 80, True, marks=slow),
        pytest.param(30, 20, 1, True, marks=slow),
        pytest.param(150, 70, 2, True, marks=slow),
        pytest.param(90, 128, 3, False, marks=slow),
        pytest.param(600, 24, 7, False, marks=slow),
        pytest.param(100, 64, 150, False, marks=slow),
        pytest.param(70, 100, 48, False, marks=slow),
    ],
)
def test_dense_clouds_match_the_oracle(device, count, size, dim, needs_weights):
    x, weights = 3 * torch.randn(2, count, dim) + 5, (torch.rand(2, count) - 0.2).relu()
    check_clouds(device, x, weights, make_reference(size, dim), 0.3, needs_weights=needs_weights)


@slow
@pytest.mark.parametrize("dim", [2, 20])
def test_ragged_clouds_with_several_references_match_the_oracle(device, dim):
    sizes = [75, 4, 20]
    x, weights = torch.randn(sum(sizes), dim), torch.rand(sum(sizes)) + 0.1
    check_clouds(device, x, weights, make_reference(7, dim, count=2), 0.4, sizes)


HARD_CLOUDS = {
    "outlier": lambda x: x.index_fill(1, torch.tensor(3), 300.0),
    "compressed outlier": lambda x: x.index_fill(1, torch.tensor(3), 1e5),
    "tiny units": lambda x: x * 1e-18,
    "squares that underflow": lambda x: x * 1e-25,
    "huge units": lambda x: x * 1e18,
    "far from the origin": lambda x: x + 1e4,
}


@slow
@pytest.mark.parametrize("dim", [2, 40])
@pytest.mark.parametrize("kind", HARD_CLOUDS)
def test_hard_rows_are_solved_on_the_device(device, kind, dim):
    x = torch.randn(2, 35, dim)
    x[1:] = HARD_CLOUDS[kind](x[1:])
    weights, reference = torch.rand(2, 35) + 0.5, make_reference(9, dim)
    check_clouds(device, x[1:], weights[1:], reference, 0.3)
    layer = LOTEmbedding(reference, blur=0.3, backend="fused").to(device)
    together = layer(x.to(device), weights.to(device))
    for row in (0, 1):
        alone = layer(x[row, None].to(device), weights[row, None].to(device))
        assert torch.equal(together[row], alone[0])


@slow
def test_a_small_blur_is_solved_on_the_device(device):
    x, weights = torch.randn(1, 40, 2), torch.rand(1, 40) + 0.5
    check_clouds(device, x, weights, make_reference(9, 2), 0.012)


@slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_images_with_channels_match_the_oracle(device, dtype):
    images = (255 * (torch.rand(1, 2, 9, 7) - 0.4).relu()).to(device, dtype)
    images.requires_grad_(dtype != torch.uint8)
    reference = references.gaussian(9)
    features = LOTEmbedding(reference, channels=2, blur=0.3, backend="fused").to(device)(images)
    grad_features = torch.randn_like(features)
    grid = Measures.from_images(images.detach()).points
    expected = compute_oracle(grid, images.detach().view(2, -1), reference, 0.3, grad_features)
    assert_near(features, expected[0])
    if images.requires_grad:
        features.backward(grad_features)
        assert images.grad.dtype == dtype
        assert_near(images.grad, expected[2])


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["feature map", "masked"])
def test_a_pool_matches_the_oracle(device, form, dtype):
    pool = LOTPool(48, 9, backend="fused").to(device)
    pool.embedding.blur_change.data.fill_(0.05)
    x = torch.randn(2, 48, 5, 7).to(device, dtype).requires_grad_()
    tokens, mask = x.flatten(2).mT, torch.ones(2, 35, dtype=torch.bool, device=device)
    if form == "masked":
        mask[0, 20:] = False
        pooled = pool(tokens.where(mask[..., None], torch.nan).contiguous(), mask=mask)
    else:
        pooled = pool(x)
    grad_pooled = torch.randn_like(pooled)
    pooled.backward(grad_pooled)
    reference = pool.embedding.reference
    expected = compute_oracle(tokens.detach(), mask, reference, pool.blur, 3 * grad_pooled.double())
    assert_near(pooled, 3 * expected[0])
    assert_near(x.grad.flatten(2).mT, expected[1])
    assert_near(pool.embedding.reference_points.grad, expected[3])
    assert_near(pool.embedding.blur_change.grad, 5 * pool.blur * expected[4])


def test_a_sum_of_the_pooled_features_has_the_gradient_of_the_mean(device):
    pool, x = (
        LOTPool(48, 9, backend="fused").to(device),
        torch.randn(2, 35, 48, device=device).requires_grad_(),
    )
    pool(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 9 / 35), rtol=1e-3, atol=0)
    assert pool.embedding.reference_points.grad.abs().max() < 1e-6


@pytest.mark.parametrize("dim", [pytest.param(2, marks=slow), 48])
def test_a_pool_gives_nan_for_invalid_sets_and_zeros_for_empty_ones(device, dim):
    pool, x, weights = (
        LOTPool(dim, 9, backend="fused").to(device),
        torch.randn(5, 35, dim),
        torch.ones(5, 35),
    )
    x[1, 3, 1], weights[2], weights[3, 0], x[4] = torch.inf, 0, -1, x[4, :1].clone()
    x = x.to(device).requires_grad_()
    pooled = pool(x, weights=weights.to(device))
    pooled.backward(torch.randn_like(pooled))
    for result in (pooled, x.grad.flatten(1)):
        assert result[[0, 4]].isfinite().all()
        assert result[[1, 3]].isnan().all()
        assert not result[2].any()
    assert torch.equal(pooled[4], x[4, 0].repeat(9))


@slow
def test_a_pool_gives_nan_and_not_an_unconverged_value(device):
    pool = LOTPool(48, 9, backend="fused").to(device)
    pool.max_iter = 2
    x = torch.randn(1, 35, 48, device=device).requires_grad_()
    pooled = pool(x)
    pooled.backward(torch.randn_like(pooled))
    assert pooled.isnan().all()
    assert x.grad.isnan().all()
