"""The compiled passes and the torch ones are held to one contract."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from torch_lot import LOTEmbedding, Measures, references
from torch_lot.functional import lot_embedding
from torch_lot.ops.registry import FUSED_KERNELS
from torch_lot.solvers import loop, standardising
from torch_lot.solvers.entropic import adjoint, ascent, backends, tiles
from torch_lot.solvers.entropic.cpu import backend, direct
from torch_lot.solvers.tiling import rows

NAMES = "points", "weights", "reference", "blur"


@contextmanager
def in_torch():
    """No compiled standardising, ascent or adjoint."""

    def solve(_, problem):
        return ascent.ascend(problem, tiles.Tiles(problem.target))

    def suspect_all(points, weights, dtype):
        blank = standardising.tensors.standardise(points, weights, dtype)
        return blank, torch.ones(len(weights), dtype=torch.bool).numpy()

    with (
        patch.dict(FUSED_KERNELS, clear=True),
        patch.object(backends, "solve", solve),
        patch.object(backend, "pull_back", adjoint.pull_back),
        patch("torch_lot.solvers.standardising.cpu.standardise", suspect_all),
    ):
        yield


@contextmanager
def compiled_only():
    with patch.object(loop, "pairs", side_effect=AssertionError("a row was left to the loop")):
        yield


@contextmanager
def streamed():
    with (
        patch.object(backend, "LARGEST_STORED", 8),
        patch.object(adjoint, "pull_back", side_effect=AssertionError("the torch adjoint ran")),
    ):
        yield


def results(inputs, wanted, **options):
    """The features, and a fixed loss's gradients."""
    leaves = [
        x.clone().requires_grad_(name in wanted) for name, x in zip(NAMES, inputs, strict=True)
    ]
    points, weights, reference, blur = leaves
    features = lot_embedding(points, reference, weights, blur=blur, **options)
    slope = torch.arange(features.numel()).view_as(features).square().sin().to(features.dtype)
    return [features, *torch.autograd.grad(features, [x for x in leaves if x.requires_grad], slope)]


def assert_near(found, expected, share):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).norm() <= share * theirs.norm()


@st.composite
def problems(draw):
    """Sizes on both sides of every tile's, square's and panel's edge."""
    torch.manual_seed(draw(st.integers(0, 2**20)))
    dtype, dim = (
        draw(st.sampled_from([torch.float32, torch.float64])),
        draw(st.sampled_from([1, 2, 3, 8, 9, 37])),
    )
    count, size = (
        draw(st.sampled_from([23, 32, 65, 113, 601])),
        draw(st.sampled_from([3, 5, 16, 33, 70])),
    )
    weights = (torch.rand(3, count) + 0.1) * (
        torch.rand(3, count) > draw(st.sampled_from([0, 0.3]))
    )
    reference = torch.randn(draw(st.integers(1, 2)), size, dim)
    inputs = 2 * torch.randn(3, count, dim) + 5, weights, reference, torch.tensor(0.4)
    return [x.to(dtype) for x in inputs], draw(st.sets(st.sampled_from(NAMES), min_size=1))


@pytest.mark.parametrize("way", [compiled_only, streamed])
@settings(max_examples=40)
@given(problem=problems())
def test_compiled_values_and_gradients_are_those_of_torch(way, problem):
    double = problem[0][0].dtype == torch.float64
    options = {"tol": 1e-10 if double else 1e-3}
    with in_torch():
        expected = results(*problem, **options)
    with way():
        assert_near(results(*problem, **options), expected, 1e-7 if double else 3e-3)


def test_a_streamed_gradient_by_the_references_weights_is_that_of_torch():
    x, y, b = torch.randn(1, 900, 2), torch.randn(1, 9, 2), (torch.rand(1, 9) + 1).requires_grad_()
    found = []
    for way in (streamed, in_torch):
        with way():
            found += torch.autograd.grad(lot_embedding(x, Measures(y, b), blur=0.3).sin().sum(), b)
    assert_near(found[:1], found[1:], 3e-3)


def test_both_forms_take_the_same_steps():
    x, layer = (
        torch.randn(40, 90, 2).double() ** 3,
        LOTEmbedding(references.gaussian(20), blur=0.15),
    )
    with in_torch():
        expected = layer.transport(x).iterations
    with compiled_only():
        assert (layer.transport(x).iterations == expected).float().mean() > 0.9


@pytest.mark.parametrize("dim", [2, 9, 40])
def test_compiled_exact_maps_plans_and_gradients_are_those_of_the_loop(dim):
    layer = LOTEmbedding(Measures(torch.randn(2, 19, dim), torch.rand(2, 19)), blur=0)
    x, weights = torch.randn(3, 45, dim, requires_grad=True), (torch.rand(3, 45) - 0.3).relu()
    outputs = []
    for way in (compiled_only, in_torch):
        with way():
            result = layer.transport(x, weights)
            (gradient,) = torch.autograd.grad(result.maps.sin().sum(), x)
        outputs.append([result.maps, result.plan, gradient])
    assert_near(*outputs, 1e-6)


@pytest.mark.parametrize("blur", [0, 0.2])
@pytest.mark.parametrize("ragged", [False, True])
def test_unusual_rows_among_ordinary_ones_are_as_they_are_alone(blur, ragged, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK", 1)
    x, weights = torch.randn(11, 60, 3), torch.rand(11, 60).double()
    x[1, 0], x[9], weights[4], weights[10] = 1e6, x[9] * 1e-33, 0, weights[10] * 1e-60
    options = {"blur": blur, "learnable": bool(blur), "on_empty": "zeros"}
    layer = LOTEmbedding(torch.randn(2, 7, 3), **options)
    leaves = [x.requires_grad_(), *layer.parameters()]
    sizes = [60 - 3 * row * ragged for row in range(11)]
    clouds = [[each[row, :size] for row, size in enumerate(sizes)] for each in (x, weights)]
    together = layer(*clouds) if ragged else layer(x, weights)
    alone = torch.cat([layer(a[None], b[None]) for a, b in zip(*clouds, strict=True)])
    slope = torch.randn_like(alone) / alone.detach().abs().amax(1, keepdim=True).clamp_min(1)
    assert together.any(1).tolist() == [row != 4 for row in range(11)]
    assert_near(together, alone, 1e-4)
    found, expected = (
        torch.autograd.grad(z, leaves, slope, retain_graph=True) for z in (together, alone)
    )
    assert_near([*found[0], *found[1:]], [*expected[0], *expected[1:]], 1e-3)


def test_only_the_needed_gradients_are_allocated():
    layer = LOTEmbedding(references.gaussian(8), learnable=True)
    with patch.object(direct, "run_backward", wraps=direct.run_backward) as run_backward:
        layer(torch.randn(2, 30, 2)).sum().backward()
    gradients = run_backward.call_args.args[-1]
    assert [gradient is not None for gradient in gradients] == [False, False, True, False, False]


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.name())
        return function(*args, **kwargs or {})


def test_the_dispatcher_is_used_when_it_is_watched_and_agrees():
    inputs = torch.randn(3, 40, 2), torch.rand(3, 40), torch.randn(1, 9, 2), torch.tensor(0.3)
    with Watching() as mode:
        watched = results(inputs, NAMES)
    assert {"torch_lot::solve_transport", "torch_lot::compute_vjp"} <= mode.names
    assert_near(results(inputs, NAMES), watched, 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_the_solve_and_not_its_result():
    layer, x = LOTEmbedding(references.gaussian(5)), torch.randn(2, 2, 9, 2)
    traced = torch.jit.trace(layer, x[0], check_trace=False)
    torch.testing.assert_close(traced(x[1]), layer(x[1]))


def test_changing_an_input_before_the_backward_pass_is_caught():
    layer, x = LOTEmbedding(references.gaussian(5)), torch.randn(2, 9, 2, requires_grad=True) * 2
    features = layer(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        features.sum().backward()


def test_features_follow_any_change_of_the_references_weights():
    layer, x = LOTEmbedding(references.gaussian(4)), torch.randn(2, 30, 2, requires_grad=True)
    assert layer(x)[:, :2].all()
    layer.reference_weights.data[0, 0] = 0
    assert not layer(x)[:, :2].any()
