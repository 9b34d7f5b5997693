"""The CUDA path, with a stand-in kernel: routing, fallback, synchronization and host overhead."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import func
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch_lot import ConvergenceWarning, LOTEmbedding, LOTPool, Measures, references
from torch_lot.functional import lot_embedding
from torch_lot.kernels.interface import Batch
from torch_lot.measures import Storage
from torch_lot.ops import dispatch
from torch_lot.ops.registry import FUSED_KERNELS, KernelEntry
from torch_lot.pyg import LOTAggregation
from torch_lot.solvers.settings import Settings

INDEX, PTR = torch.arange(36) % 3, torch.tensor([0, 12, 24, 36])
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def record_operators():
    """Yield the names of the operators that run, without disabling the eager bypass."""
    with patch.object(torch._C, "_len_torch_dispatch_stack", lambda: 0), OperatorRecorder() as mode:
        yield mode.names


def make_embedding(size=6, **options):
    reference = Measures(torch.randn(2, size, 2), torch.rand(2, size) + 0.5)
    return LOTEmbedding(reference, blur=0.4, learnable=True, learn_blur=True, **options)


def run_step(module, x, *args, **kwargs):
    """Return the output, and a loss's gradients with respect to ``x`` and the parameters."""
    x = x.detach().requires_grad_()
    output = module(x, *args, **kwargs)
    grad_output = torch.linspace(-30, 30, output.numel()).sin().view_as(output).to(output.dtype)
    return output, *torch.autograd.grad(output, [x, *module.parameters()], grad_output)


def assert_near(actual, expected, tolerance=5e-3):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.dtype == expected_tensor.dtype
        assert (actual_tensor - expected_tensor).norm() <= tolerance * expected_tensor.norm()


POOL_CASES = {
    "tokens": lambda: (LOTPool(4, 5), torch.randn(3, 12, 4), {}),
    "masked": lambda: (LOTPool(4, 5), torch.randn(3, 12, 4), {"mask": torch.rand(3, 12) > 0.3}),
    "feature map": lambda: (LOTPool(4, 5), torch.randn(3, 4, 3, 4), {}),
    "index": lambda: (LOTPool(4, 5), torch.randn(36, 4), {"index": INDEX, "batch_size": 4}),
    "graphs": lambda: (LOTAggregation(4, 5), torch.randn(36, 4), {"index": INDEX, "dim_size": 3}),
    "ptr": lambda: (LOTAggregation(4, 5), torch.randn(36, 4), {"ptr": PTR}),
}
EMBEDDING_CASES = {
    "images": lambda: (make_embedding(), torch.rand(3, 1, 5, 5), {}),
    "clouds": lambda: (make_embedding(log_mass=True), torch.randn(3, 12, 2), {}),
    "ragged": lambda: (make_embedding(), torch.randn(36, 2), {"index": INDEX, "batch_size": 3}),
    "signed": lambda: (
        make_embedding(signed=True),
        torch.randn(36, 2),
        {"index": INDEX, "batch_size": 3, "weights": torch.randn(36)},
    ),
}
CASES = POOL_CASES | EMBEDDING_CASES


@pytest.mark.parametrize("case", CASES)
def test_results_match_the_cpu_kernel(case, kernel, use_numba):
    module, x, options = CASES[case]()
    with use_numba():
        expected = run_step(module, x, **options)
    assert_near(run_step(module, x, **options), expected, 1e-5)
    assert len(kernel.forward_calls) == len(kernel.backward_calls) == 1


@pytest.mark.parametrize("case", POOL_CASES)
def test_a_pooling_step_makes_few_calls_and_no_synchronization(case, kernel, read_status):
    module, x, options = POOL_CASES[case]()
    with record_operators() as names:
        module(x.requires_grad_(), **options).sum().backward()
    assert len(names) <= (25 if case == "tokens" else 50)
    assert not SYNCHRONIZING_OPERATORS & set(names)
    assert not {"exp", "mul", "mul_", "clamp"} & set(names)
    assert not read_status.called


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_gets_the_feature_map_and_the_blur_parameter_uncopied(dtype, kernel):
    pool, x = LOTPool(4, 5), torch.randn(3, 4, 3, 4, dtype=dtype)
    grad_x = run_step(pool, x)[1]
    ((batch, blur, _, gradients),) = kernel.backward_calls
    assert batch.targets.points.data_ptr() == x.data_ptr()
    assert grad_x.data_ptr() == gradients.points.data_ptr()
    assert (grad_x.dtype, grad_x.stride()) == (dtype, x.stride())
    assert blur.change.data_ptr() == pool.embedding.blur_change.data_ptr()


def test_an_eager_embedding_reads_only_the_status_once_in_each_pass(kernel, read_status):
    layer, images = make_embedding(), torch.rand(3, 1, 5, 5, requires_grad=True)
    layer(images)
    read_status.reset_mock()
    with record_operators() as names:
        features = layer(images)
        assert read_status.call_count == 1
        features.sum().backward()
        assert read_status.call_count == 2
    assert not (SYNCHRONIZING_OPERATORS | {"arange", "mul", "mul_", "sqrt"}) & set(names)
    assert kernel.forward_calls[-1][2].scale_features


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", EMBEDDING_CASES)
def test_failed_rows_are_recomputed_by_the_torch_solver(case, direction, kernel):
    module, x, options = EMBEDDING_CASES[case]()
    expected = run_step(module, x, **options)
    kernel.failing_rows[direction] = [1]
    assert_near(run_step(module, x, **options), expected)


def test_the_fallback_raises_and_warns(kernel):
    x = torch.randn(3, 12, 2)
    with pytest.raises(ValueError, match="Sample 0 has a negative"):
        make_embedding()(x, -torch.ones(3, 12))
    with pytest.raises(ValueError, match="Sample 0 is empty"):
        make_embedding()(x, torch.zeros(3, 12))
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        make_embedding(max_iter=1)(x)


@pytest.mark.parametrize("case", CASES)
def test_nothing_synchronizes_during_capture(case, kernel, read_status, emulate_capture):
    module, x, options = CASES[case]()
    expected = run_step(module, x, **options)
    read_status.reset_mock()
    with emulate_capture(), record_operators() as names:
        actual = run_step(module, x, **options)
    assert_near(actual, expected, 1e-5)
    assert not SYNCHRONIZING_OPERATORS & set(names)
    assert not read_status.called


def test_capture_of_the_torch_solver_raises_with_the_cause(kernel, emulate_capture):
    x, large_layer, layer = torch.randn(3, 12, 2), make_embedding(size=17), make_embedding()
    with emulate_capture():
        with pytest.raises(RuntimeError, match=r"CUDA graph.*reference of shape \(2, 17, 2\)"):
            large_layer(x)
        with pytest.raises(RuntimeError, match=r"CUDA graph.*torch\.float64"):
            layer(x.double())
        with pytest.raises(RuntimeError, match="index needs batch_size"):
            layer(x.flatten(0, 1), index=INDEX)


def test_an_index_out_of_range_is_asserted_on_the_device(kernel):
    with pytest.raises(RuntimeError, match=r"index must lie in \[0, batch_size\)"):
        LOTPool(4, 5)(torch.randn(36, 4), INDEX, batch_size=2)


def test_other_shapes_and_backends_use_the_torch_solver(kernel, use_numba):
    x = torch.randn(3, 12, 2)
    for layer in (make_embedding(size=17), make_embedding(backend="geomloss")):
        with use_numba():
            expected = run_step(layer, x)
        assert_near(run_step(layer, x), expected)
    assert not kernel.forward_calls


def test_without_triton_fused_raises_and_auto_uses_torch(monkeypatch, tmp_path):
    (tmp_path / "kernel_that_imports_triton.py").write_text("import triton\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "triton", None)
    entry = KernelEntry("kernel_that_imports_triton", is_asynchronous=True)
    monkeypatch.setitem(FUSED_KERNELS, ("entropic", "cpu"), entry)
    x = torch.randn(3, 12, 4)
    assert LOTPool(4, 5)(x).isfinite().all()
    with pytest.raises(RuntimeError, match="needs Triton"):
        LOTPool(4, 5, backend="fused")(x)
    assert LOTAggregation(4, backend="fused").pool.backend == "fused"


def compile_and_record(module, **options):
    """Compile ``module``. The returned list receives our operators in both passes' graphs."""
    operators = []

    def record(graph, _):
        targets = (node.target for node in graph.graph.nodes)
        operators.extend(x for x in targets if getattr(x, "namespace", "") == "torch_lot")
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record)
    return torch.compile(module, fullgraph=True, backend=backend, **options), operators


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", ["tokens", "feature map", "index", "ptr", "images"])
def test_a_compiled_step_has_only_capturable_operators(case, dynamic, kernel, read_status):
    module, x, options = CASES[case]()
    compiled, operators = compile_and_record(module, dynamic=dynamic)
    actual = run_step(compiled, x, **options)
    assert [torch.Tag.cudagraph_unsafe in operator.tags for operator in operators] == [False] * 2
    assert not read_status.called
    assert_near(actual, run_step(module, x, **options), 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*boxed")
def test_an_unsupported_shape_compiles_to_tagged_operators(kernel):
    compiled, operators = compile_and_record(LOTPool(4, 17))
    run_step(compiled, torch.randn(3, 12, 4))
    assert [torch.Tag.cudagraph_unsafe in operator.tags for operator in operators] == [True] * 2


@pytest.mark.slow
@pytest.mark.parametrize("case", ["feature map", "images"])
def test_inductor_accepts_the_gradient_layout(case, kernel):
    module, x, _ = CASES[case]()
    torch.compiler.reset()
    assert_near(run_step(torch.compile(module, fullgraph=True), x), run_step(module, x), 1e-4)


@pytest.mark.slow
def test_the_asynchronous_operators_pass_opcheck(kernel):
    points = torch.randn(2, 3, 9).mT.requires_grad_()
    reference = Storage(torch.randn(1, 4, 3), torch.ones(1, 4), None)
    batch = Batch(Storage(points, torch.rand(2, 9), None), reference)
    arguments = dispatch.make_arguments(batch, torch.float32, Settings(0.5), check_status=False)
    flat = arguments.flatten()
    operators = torch.ops.torch_lot
    torch.library.opcheck(operators.solve_transport_async, (*flat, True))
    flat = [x.detach() if isinstance(x, torch.Tensor) else x for x in flat]
    values, _, _, *saved, _ = operators.solve_transport_async(*flat, True)
    needs_input_grad = [True, True, True, False, True]
    torch.library.opcheck(operators.compute_vjp_async, (*flat, *saved, values, needs_input_grad))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["feature map", "index", "images"])
def test_transforms_match_those_of_the_cpu_kernel(case, kernel, use_numba):
    module, x, options = CASES[case]()
    parameters, tangent = list(module.parameters()), torch.randn_like(x)

    def compute_loss(x, module=module):
        return module(x, **options).sin().sum()

    def compute_derivatives():
        leaf = x.clone().requires_grad_()
        first = torch.autograd.grad(compute_loss(leaf), [leaf, *parameters], create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        results = [*first, *torch.autograd.grad(penalty, [leaf, *parameters])]
        results += func.jvp(compute_loss, (x,), (tangent,))
        results.append(func.vmap(func.grad(compute_loss))(torch.stack([x, x.square()])))
        results += torch.autograd.grad(checkpoint(compute_loss, leaf, use_reentrant=False), leaf)
        program = torch.export.export(module, (x,), options)
        for exported in (program, program.run_decompositions()):
            results += torch.autograd.grad(compute_loss(leaf, exported.module()), leaf)
        return results

    with use_numba():
        expected = compute_derivatives()
    assert_near(compute_derivatives(), expected, 1e-4)


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_a_learned_blur_has_the_derivatives_of_its_formula(is_asynchronous, request):
    if is_asynchronous:
        request.getfixturevalue("kernel")
    reference, x = references.gaussian(6), torch.randn(3, 12, 2)
    layer = LOTEmbedding(reference, blur=0.4, learn_blur=True)
    change = layer.blur_change
    change.data.fill_(0.05)
    results = []
    for features in (layer(x), lot_embedding(x, reference, blur=0.4 * (5 * change).exp())):
        loss = features.square().sum()
        (first,) = torch.autograd.grad(loss, change, retain_graph=True)
        (differentiable,) = torch.autograd.grad(loss, change, create_graph=True)
        results.append([first, differentiable, *torch.autograd.grad(differentiable, change)])
    assert_close(*results, rtol=1e-3, atol=0)
    change.data.fill_(10)  # the blur is clamped
    assert torch.autograd.grad(layer(x).square().sum(), change)[0] == 0


def test_features_can_be_modified_in_place(kernel):
    make_embedding()(torch.rand(3, 1, 5, 5)).relu_().sum().backward()
