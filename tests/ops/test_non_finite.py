"""Non-finite inputs and gradients: NaN for that sample where an overflow is expected."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_lot import LOTEmbedding, LOTPool, SlicedEmbedding, UnbalancedEmbedding, references
from torch_lot.functional import lot_embedding, sliced_embedding, unbalanced_embedding
from torch_lot.pyg import LOTAggregation

pytestmark = pytest.mark.filterwarnings("error")

REFERENCE = references.gaussian(6)
EMBEDDINGS = {
    "entropic": lambda: LOTEmbedding(REFERENCE, blur=0.4, learnable=True, learn_blur=True),
    "torch solver": lambda: LOTEmbedding(REFERENCE, blur=0.4, backend="geomloss"),
    "exact": lambda: LOTEmbedding(REFERENCE, blur=0),
    "unbalanced": lambda: UnbalancedEmbedding(REFERENCE, blur=0.4, learnable=True),
    "sliced": lambda: SlicedEmbedding(2, 4, 5, learnable=True),
    "lot_embedding": lambda: lambda x, **kw: lot_embedding(x, REFERENCE, blur=0.4, **kw),
    "unbalanced_embedding": lambda: lambda x, **kw: unbalanced_embedding(x, REFERENCE, **kw),
    "sliced_embedding": lambda: lambda x, **kw: sliced_embedding(x, torch.eye(2), **kw),
}
LAYERS = EMBEDDINGS | {"pool": lambda: LOTPool(2, 4)}


@pytest.fixture(params=["cpu kernel", "asynchronous kernel"])
def _each_kernel(request):
    if request.param == "asynchronous kernel":
        request.getfixturevalue("kernel")


def run_step(layer, x):
    x = x.clone().requires_grad_()
    output = layer(x)
    grad_output = torch.linspace(-9, 9, output.numel()).sin().view_as(output).to(output.dtype)
    return output.detach(), torch.autograd.grad(output, x, grad_output)[0]


def assert_only_sample_1_is_nan(layer, x, value):
    expected = run_step(layer, x)
    x = x.clone()
    x[1].view(-1)[3] = value
    for actual_tensor, expected_tensor in zip(run_step(layer, x), expected, strict=True):
        assert actual_tensor[1].isnan().all()
        assert_close(actual_tensor[::2], expected_tensor[::2], atol=2e-3, rtol=1e-2)


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_pooling_gives_nan_in_any_precision(dtype, value):
    x, pool, aggregation = torch.randn(3, 12, 2).to(dtype), LOTPool(2, 4), LOTAggregation(2, 4)
    assert_only_sample_1_is_nan(pool, x, value)
    assert_only_sample_1_is_nan(lambda weights: pool(x, weights=weights), x[..., 0].exp(), value)
    ptr = torch.tensor([0, 12, 24, 36])
    assert_only_sample_1_is_nan(lambda x: aggregation(x.flatten(0, 1), ptr=ptr), x, value)
    assert pool(x * value).isnan().all()


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_embedding_gives_nan_only_in_mixed_precision(name, value):
    layer, x = EMBEDDINGS[name](), torch.randn(3, 12, 2)
    assert_only_sample_1_is_nan(layer, x.half(), value)
    if name != "exact":  # it has no gradient with respect to pixels
        assert_only_sample_1_is_nan(layer, torch.rand(3, 1, 4, 4).bfloat16(), value)
    with torch.autocast("cpu"):
        assert_only_sample_1_is_nan(layer, x, value)
    x[1, 0, 0] = value
    with pytest.raises(ValueError, match=r"Sample 1 has a point that is not finite"):
        layer(x)


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_negative_and_empty_measures_still_raise(name):
    layer, x, weights = EMBEDDINGS[name](), torch.randn(3, 12, 2).half(), torch.ones(3, 12)
    x[0, 0, 0] = torch.nan
    for value, message in ((-1, "Sample 2 has a negative"), (0, "Sample 2 is empty")):
        weights[2] = value
        with pytest.raises(ValueError, match=message):
            layer(x, weights=weights)


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("has_outlier", [False, True])  # an outlier needs the torch solver
@pytest.mark.parametrize("name", LAYERS)
def test_a_non_finite_grad_output_gives_non_finite_gradients(name, has_outlier, value):
    layer, x = LAYERS[name](), torch.randn(3, 30, 2)
    x[1, 0] *= 1e6 if has_outlier else 1
    output = layer(x.requires_grad_())
    grad_output = torch.ones_like(output)
    grad_output[1, 0], grad_output[2, 0] = value, -value
    parameters = list(layer.parameters()) if isinstance(layer, nn.Module) else []
    grad_x, *grad_parameters = torch.autograd.grad(output, [x, *parameters], grad_output)
    assert not any(gradient.isfinite().all() for gradient in (*grad_x[1:], *grad_parameters))


def test_higher_derivatives_of_a_non_finite_set_are_nan():
    pool, x = LOTPool(2, 4), torch.randn(3, 12, 2)
    x[1, 0, 0] = torch.nan
    (first,) = torch.autograd.grad(pool(x.requires_grad_()).sin().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    assert second.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("overflow", ["forward", "backward"])
@pytest.mark.parametrize("name", ["pool", "entropic", "exact", "unbalanced", "sliced"])
def test_grad_scaler_skips_the_step_that_overflows(name, overflow):
    layer = LAYERS[name]()
    model = nn.Sequential(nn.Linear(2, 2), layer, nn.Linear(layer.out_features, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def run_training_step(x, scale):
        """Return whether the step was taken."""
        scaler, before = torch.amp.GradScaler("cpu", scale), model[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (model(x).float() - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return not torch.equal(model[0].weight, before)

    x = torch.randn(3, 12, 2)
    if overflow == "forward":
        assert not run_training_step(x * torch.tensor([1, 1e7, 1]).view(3, 1, 1), 4.0)
    else:
        assert not run_training_step(x, 2.0**40)
    assert run_training_step(x, 4.0)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
