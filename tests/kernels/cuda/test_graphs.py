"""Synchronization and CUDA graphs, which only a real device can show."""

import warnings

import pytest
import torch
from torch._dynamo.utils import counters

from experiments.benchmarks.gpu.timing import capture_step, create_step
from torch_lot import LOTEmbedding, LOTPool, references

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_case(name):
    """Return a module, its input, the output's gradient, and keyword arguments."""
    module, x, options = LOTPool(48, 9, backend="fused"), torch.randn(4, 35, 48), {}
    if name == "images":
        module, x = LOTEmbedding(references.gaussian(9), backend="fused"), torch.rand(4, 1, 9, 7)
    elif name == "index":
        index = torch.arange(140, device="cuda") % 4
        x, options = x.flatten(0, 1), {"index": index, "batch_size": 4}
    elif name == "masked":
        options = {"mask": torch.rand(4, 35, device="cuda") > 0.2}
    return module.cuda(), x.cuda(), torch.randn(4, module.out_features, device="cuda"), options


@pytest.mark.parametrize(("name", "expected_count"), [("tokens", 0), ("index", 0), ("images", 2)])
def test_an_eager_step_synchronizes_only_to_read_a_status(name, expected_count):
    *arguments, options = make_case(name)
    step = create_step(*arguments, **options)
    step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == expected_count


@pytest.mark.parametrize("name", ["tokens", "masked", "index", "images"])
def test_a_captured_step_replays_on_new_input_with_a_hard_row(name):
    module, x, grad_output, options = make_case(name)
    captured = capture_step(create_step(module, x, grad_output, **options), x.device)
    x.uniform_()
    x[1] *= 1e32 if name == "images" else 1
    x.view(-1)[0] = 1e4
    captured.graph.replay()
    expected = create_step(module, x, grad_output, **options)()
    torch.testing.assert_close(captured.outputs, expected)


@pytest.mark.parametrize("name", ["tokens", "index", "images"])
def test_a_compiled_step_is_one_cuda_graph_in_each_pass(name):
    module, x, grad_output, options = make_case(name)
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(module, mode="reduce-overhead", fullgraph=True)
    inputs = [x.requires_grad_(), *module.parameters()]

    def run_step(function):
        output = function(x, **options)
        gradients = torch.autograd.grad(output, inputs, grad_output)
        return [tensor.detach().clone() for tensor in (output, *gradients)]

    for _ in range(3):
        run_step(compiled)
    x.data.uniform_()
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = run_step(compiled)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    names = [event.name for event in profile.events()]
    assert not counters["inductor"]["cudagraph_skips"]
    assert names.count("cudaGraphLaunch") == 2
    assert not [event for event in names if event.startswith("torch_lot::")]
    torch.testing.assert_close(actual, run_step(module), rtol=1e-3, atol=1e-3)
