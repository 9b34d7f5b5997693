"""What every module must bear: half precision, safetensors, and tensors that have no values."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.oracles import run_python
from torch_lot import (
    LDA,
    PGA,
    LOTEmbedding,
    Standardize,
    TangentPCA,
    UnbalancedEmbedding,
    references,
)
from torch_lot.lightning import LOTClassifier


def paris():
    return torch.tensor([48.85, 2.35]) + 0.05 * torch.randn(12, 40, 2)


MODULES = {
    "layer": lambda x: (LOTEmbedding(references.barycenter(x, 16)), x),
    "learned": lambda x: (LOTEmbedding(x[0], learnable=True, learn_blur=True), x),
    "unbalanced": lambda x: (UnbalancedEmbedding(x[0], reach=0.3 + x[0, 0, 0].item() % 1), x),
    "growth": lambda x: (TangentPCA(2, 16, reach=0.3 + x[0, 0, 0].item() % 1).fit(x), x),
    "tangent": lambda x: (TangentPCA(2, 16).fit(x), x),
    "pga": lambda x: (PGA(1, 16).fit(x), x),
    "standardize": lambda x: (Standardize(80).fit(x.flatten(1)), x.flatten(1)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODULES)
def test_a_half_model_rounds_its_output_and_nothing_else(name, dtype):
    module, x = MODULES[name](paris())
    expected = module(x)
    net = nn.Sequential(module, nn.Linear(expected.shape[1], 3)).to(dtype)
    assert torch.equal(module(x), expected.to(dtype))
    assert net(x).dtype == dtype
    assert torch.equal(module.float()(x), expected)


@pytest.mark.parametrize("name", [*MODULES, "lda", "classifier"])
def test_every_module_saves_as_safetensors(name):
    others = {
        "lda": lambda x: (LDA(80, 3).fit(x.flatten(1), torch.arange(12) % 3), x.flatten(1)),
        "classifier": lambda x: (LOTClassifier(3, size=9), x),
    }
    (module, x), (twin, _) = ((MODULES | others)[name](paris()) for _ in range(2))
    twin.load_state_dict(load(save(module.state_dict())))
    assert torch.equal(twin(x), module(x))


@contextmanager
def on_meta():
    with torch.device("meta"):
        yield


@pytest.mark.parametrize("mode", [on_meta, FakeTensorMode])
@pytest.mark.parametrize("blur", [None, 0])
def test_tensors_without_values_give_shapes_and_poison_nothing(mode, blur):
    shape = (2, 1, 11 + (blur is None), 13 + (mode is on_meta))  # that no other test has used
    with mode():
        layer = LOTEmbedding(references.gaussian(7), blur=blur, learnable=blur is None)
        assert layer(torch.rand(shape)).shape == (2, 14)
        assert LOTEmbedding(references.gaussian(7, 5))(torch.rand(3, 9, 5)).shape == (3, 35)
    images = torch.zeros(shape)
    images[..., 0, 0] = 1
    corner = (0.5 - torch.tensor(shape[2:]) / 2) * 2 / shape[3]
    maps = LOTEmbedding(references.gaussian(7), blur=blur).transport(images).maps
    torch.testing.assert_close(maps, corner.expand_as(maps))


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_built_on_meta_loads_a_state(assign):
    real, x = LOTEmbedding(references.gaussian(60, 1), learn_blur=True), torch.randn(2, 30, 1)
    with on_meta():
        layer = LOTEmbedding(references.gaussian(60, 1), learn_blur=True)
        assert "LOTEmbedding" in repr(layer)
    layer = layer if assign else layer.to_empty(device="cpu")
    layer.load_state_dict(real.state_dict(), assign=assign)
    assert torch.equal(layer(x), real(x))


def test_a_real_call_under_a_default_device_of_meta_is_real():
    program = """
import torch
from torch_lot import *
images, reference = torch.rand(2, 1, 9, 9, requires_grad=True), references.gaussian(7)
layers = [LOTEmbedding(reference, blur=blur) for blur in (None, 0)]
with torch.device("meta"):
    first = [layers[0](images), layers[1](images.detach())]
assert all(torch.equal(z, layer(images.detach())) for z, layer in zip(first, layers))
"""
    run_python("-c", program)
