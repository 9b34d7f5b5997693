"""The pooling layer."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.oracles import map_error, pot_maps
from torch_lot import ConvergenceWarning, LOTPool, Measures


@pytest.fixture
def pool():
    return LOTPool(6, 4)


def test_its_outputs_are_the_maps_that_pot_finds(pool):
    x = torch.randn(3, 30, 6)
    expected = pot_maps(Measures(x), pool.embedding.reference.detach(), 0.3)
    assert pool.out_features == 24
    assert map_error(pool(x).detach().view(3, 4, 6), expected, Measures(x)) < 0.005


@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from([1, 3, 16]))
def test_the_outputs_average_to_the_mean_and_follow_order_shift_and_scale(seed, count, size):
    torch.manual_seed(seed)
    pool, x, shift = LOTPool(5, size), torch.randn(2, count, 5), torch.randn(5)
    pooled = pool(x).view(2, size, 5)
    torch.testing.assert_close(pooled.mean(1), x.mean(1), atol=5e-3, rtol=0)
    moved = pool(3 * x[:, torch.randperm(count)] + shift).view(2, size, 5)
    torch.testing.assert_close(moved, 3 * pooled + shift, atol=2e-2, rtol=0)


@pytest.mark.parametrize("grid", [(3, 5), (6, 6), (2, 3, 2)])
def test_every_form_of_input_gives_the_same(pool, grid):
    maps, mask = torch.randn(3, 6, *grid, requires_grad=True), torch.rand(3, *grid) > 0.3
    weights, tokens, real = torch.rand(3, *grid), maps.flatten(2).mT, mask.flatten(1)
    order = torch.randperm(int(real.sum()))
    forms = [
        pool(maps, mask=mask, weights=weights),
        pool(maps, mask=mask[:, None], weights=weights[:, None]),
        pool(
            tokens.where(real[..., None], torch.nan), mask=real.long(), weights=weights.flatten(1)
        ),
        pool(tokens[real][order], real.nonzero()[order, 0], weights=weights[mask][order]),
    ]
    slopes = [torch.autograd.grad(each.sin().sum(), maps, retain_graph=True)[0] for each in forms]
    for form, slope in zip(forms, slopes, strict=True):
        torch.testing.assert_close(form, forms[0], atol=5e-3, rtol=0)
        torch.testing.assert_close(slope, slopes[0], atol=5e-3, rtol=0)
    assert not slopes[0].movedim(1, -1)[~mask].any()


def test_an_empty_set_gives_zeros_and_no_gradient(pool):
    x, mask = torch.randn(3, 5, 6, requires_grad=True), torch.tensor([[1], [0], [1]]).expand(3, 5)
    for pooled in (pool(x, mask=mask), pool(x[::2].flatten(0, 1), torch.tensor([0] * 5 + [2] * 5))):
        assert pooled.any(1).tolist() == [True, False, True]
        gradients = torch.autograd.grad(pooled.square().sum(), [x, *pool.parameters()])
        assert all(each.isfinite().all() and each.any() for each in gradients)
        assert not gradients[0][1].any()
    nothing = pool(x[0, :0], torch.zeros(0, dtype=torch.long), batch_size=2)
    assert torch.equal(nothing, torch.zeros(2, 24))
    assert not torch.autograd.grad(nothing.sum(), x)[0].any()
    assert torch.equal(pool(x[:, :0]), torch.zeros(3, 24))
    assert pool(x[:0]).shape == (0, 24)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("own", [torch.bfloat16, torch.float32, torch.float64])
def test_the_output_has_the_inputs_dtype(pool, dtype, own):
    x = torch.randn(2, 20, 6).to(dtype).requires_grad_()
    expected = pool(x.float()).to(dtype)
    with torch.autocast("cpu"):
        pooled = pool.to(own)(x)
    torch.testing.assert_close(pooled, expected, atol=0.02 if dtype.itemsize == 2 else 3e-3, rtol=0)
    pooled.sum().backward()
    assert x.grad.dtype == dtype


def test_it_learns_what_a_mean_cannot_see_and_keeps_it(pool):
    labels = torch.arange(64) % 2
    x = torch.randn(64, 40, 6)
    x[..., 0] *= 1 + labels[:, None]
    x -= x.mean(1, keepdim=True)
    net, start = nn.Sequential(pool, nn.Linear(24, 2)), copy.deepcopy(pool)
    optimiser = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), labels).backward()
        optimiser.step()
    assert (net(x).argmax(1) == labels).float().mean() > 0.95
    assert abs(pool.blur - 0.3) > 0.01
    start.load_state_dict(pool.state_dict())
    assert torch.equal(start(x), pool(x))
    pool.reset_parameters()
    assert pool.blur == 0.3
    assert not torch.equal(pool.embedding.reference_points, start.embedding.reference_points)


@pytest.mark.parametrize("count", [1, 13, 18, 49])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_identical_members_have_the_derivatives_of_their_mean(pool, count, dtype):
    x, found = torch.randn(8, 1, 6, dtype=dtype).repeat(1, count, 1).requires_grad_(), []
    for pooled in (pool(x), x.mean(1).repeat(1, 4)):
        (slope,) = torch.autograd.grad(pooled.sin().sum(), x, create_graph=True)
        found.append([slope, *torch.autograd.grad(slope.square().sum(), x)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-2)


def test_it_can_be_built_on_meta_and_then_reset():
    with torch.device("meta"):
        pool = LOTPool(6, 4)
    pool.to_empty(device="cpu").embedding.reference_weights.copy_(torch.tensor([1, -2, 0, 90]))
    pool.reset_parameters()
    x = torch.randn(2, 30, 6)
    torch.testing.assert_close(pool(x).view(2, 4, 6).mean(1), x.mean(1), atol=5e-3, rtol=0)


def test_a_setting_is_obeyed_or_refused(pool):
    pool.max_iter = 1
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        pool(torch.randn(2, 30, 6))
    pool.embedding.log_mass = True
    with pytest.raises(ValueError, match="log_mass"):
        pool(torch.randn(2, 30, 6))


def test_the_blur_can_be_fixed_and_set():
    pool, x = LOTPool(6, 4, blur=0.2, learn_blur=False), torch.randn(2, 30, 6)
    assert (pool.blur, len([*pool.parameters()])) == (0.2, 1)
    pool.blur = 1e3
    torch.testing.assert_close(pool(x), x.mean(1).repeat(1, 4), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: pool(torch.randn(2, 6, 9)), r"\(2, 6, 9\).*x\.mT"),
        (lambda pool: pool(torch.randn(2, 4, 4, 6)), r"x\.flatten\(1, -2\)"),
        (lambda pool: pool(torch.randn(9, 6)), "without an index"),
        (lambda pool: pool(torch.randn(2, 9, 6), torch.ones(2, 9).bool()), "mask=mask"),
        (
            lambda pool: pool(torch.nested.nested_tensor([torch.ones(2, 6)], layout=torch.jagged)),
            "Pad",
        ),
        (lambda pool: pool(torch.randn(2, 9, 6), batch_size=2), "batch_size cannot"),
        (lambda pool: pool(torch.ones(2, 9, 6).long()), "must be floats"),
        (
            lambda pool: pool(torch.randn(2, 6, 3, 4), mask=torch.ones(2, 4, 3).bool()),
            r"\(2, 3, 4\)",
        ),
        (lambda pool: pool(torch.randn(2, 9, 6), weights=-torch.ones(2, 9)), "Sample 0.*negative"),
        (lambda _: LOTPool(6, backend="pot"), "backend must be"),
        (lambda _: LOTPool(6, 0), "size must be"),
        (lambda _: LOTPool(6, blur=0), "positive blur"),
    ],
)
def test_bad_input_is_named(pool, call, message):
    with pytest.raises(ValueError, match=message):
        call(pool)


def forms(batch, count):
    x, index = torch.randn(batch, count, 6), torch.randint(3, (batch * count,))
    return {
        "tokens": ((x,), {"mask": torch.rand(batch, count) > 0.3}),
        "map": ((torch.randn(batch, 6, count, 3),), {}),
        "nodes": ((x.flatten(0, 1), index), {"batch_size": 4}),
    }


def assert_alike(pool, other, args, kwargs):
    x, found = args[0].requires_grad_(), []
    for module in (pool, other):
        pooled = module(*args, **kwargs)
        found.append([pooled, *torch.autograd.grad(pooled.sin().sum(), [x, *module.parameters()])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", ["tokens", "map", "nodes"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_whole(pool, form, backend):
    torch.compiler.reset()
    compiled = torch.compile(pool, fullgraph=True, backend=backend)
    for sizes in ((2, 9), (3, 11)):
        assert_alike(pool, compiled, *forms(*sizes)[form])


@pytest.mark.parametrize("form", ["tokens", "map", "nodes"])
def test_it_exports_with_free_sizes(pool, form):
    free, file = torch.export.Dim.DYNAMIC, io.BytesIO()
    shapes = {
        "tokens": {"x": {0: free, 1: free}, "mask": {0: free, 1: free}},
        "map": {"x": {0: free, 2: free}},
        "nodes": {"x": {0: free}, "index": {0: free}, "batch_size": None},
    }
    program = torch.export.export(pool, *forms(2, 9)[form], dynamic_shapes=shapes[form])
    torch.export.save(program, file)
    assert_alike(pool, torch.export.load(file).module(), *forms(5, 12)[form])


def test_sets_of_different_sizes_get_advice_that_works():
    bags = [torch.randn(5, 4), torch.randn(7, 4)]
    for sets in (bags, Measures.from_list(bags)):
        with pytest.raises(TypeError, match=r"torch\.cat, and give an index"):
            LOTPool(4)(sets)
    with pytest.raises(TypeError, match=r"Measures\.from_list"):
        Measures(bags)
