"""The CUDA kernels under torch's transforms, and laws that hold for any shape."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_lot import LOTPool


def run_step(function, pool, x):
    output = function(x := x.detach().requires_grad_())
    return output, *torch.autograd.grad(output.sin().sum(), [x, *pool.parameters()])


@settings(max_examples=8)
@given(st.integers(1, 70), st.sampled_from([2, 48]), st.sampled_from([1, 9, 16]))
def test_maps_average_to_the_mean_and_follow_order_shift_and_scale(device, count, dim, size):
    torch.manual_seed(count)
    pool, x = LOTPool(dim, size, backend="fused").to(device), torch.randn(1, count, dim).to(device)
    maps, moved = pool(torch.cat([x, 3 * x.flip(1) + 7])).view(2, size, dim)
    torch.testing.assert_close(maps.mean(0), x[0].mean(0), atol=5e-3, rtol=0)
    torch.testing.assert_close(moved, 3 * maps + 7, atol=2e-2, rtol=0)


@pytest.mark.slow
def test_compiled_and_exported_pools_take_any_batch_size(device):
    pool, x = LOTPool(48, 9, backend="fused").to(device), torch.randn(3, 35, 48, device=device)
    torch.compiler.reset()
    compiled = torch.compile(pool, fullgraph=True, dynamic=True, backend="aot_eager")
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("count")}
    exported = torch.export.export(pool, (x[:2, :20].clone(),), dynamic_shapes=(sizes,)).module()
    expected = run_step(pool, pool, x)
    torch.testing.assert_close(run_step(compiled, pool, x), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(run_step(exported, exported, x), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_per_sample_gradients_sum_to_the_batch_gradient(device):
    pool, x = LOTPool(48, 9, backend="fused").to(device), torch.randn(3, 35, 48, device=device)

    def compute_loss(parameters, tokens):
        return torch.func.functional_call(pool, parameters, tokens[None]).sin().sum()

    gradients = torch.func.vmap(torch.func.grad(compute_loss), (None, 0))(
        dict(pool.named_parameters()), x
    )
    actual = [gradient.sum(0) for gradient in gradients.values()]
    torch.testing.assert_close(actual, list(run_step(pool, pool, x)[2:]), atol=1e-3, rtol=1e-3)
