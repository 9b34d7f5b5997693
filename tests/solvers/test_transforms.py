"""Every way that torch has to take a derivative gives the same one, for every input."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

from torch_lot import PGA, LOTEmbedding, Measures, references, wasserstein_distance
from torch_lot.functional import lot_embedding
from torch_lot.solvers.exact import direct, distance
from torch_lot.solvers.exact import method as exact

INDEX = torch.tensor([1, 0, 1, 1, 0, 1, 0])
precise = partial(lot_embedding, tol=1e-13, log_mass=True)


def positive(*shapes):
    return tuple(torch.rand(shape, dtype=torch.float64) + 0.3 for shape in shapes)


def ragged(x):
    return Measures.from_index(x, INDEX, batch_size=2)


def costs(x, blur):
    return LOTEmbedding(references.gaussian(3), blur=blur, tol=1e-13).transport(x).cost


# Each function, with the shapes of its inputs.
CASES = {
    "clouds": (
        lambda x, a, y, b, blur: precise(x, Measures(y, b), a, blur=blur),
        [(2, 5, 2), (2, 5), (2, 3, 2), (2, 3), ()],
    ),
    "ragged": (
        lambda x, a, y: precise(x, y, a, index=INDEX, batch_size=2, blur=0.5),
        [(7, 2), (7,), (3, 2)],
    ),
    "pixels": (lambda x, y: precise(x, y, channels=2, blur=0.5), [(1, 2, 2, 3), (3, 2)]),
    "repeated row": (lambda x, y: precise(Measures(x)[[0, 0]], y, blur=0.5), [(1, 5, 2), (3, 2)]),
    "exact": (lambda x: precise(ragged(x), references.gaussian(3), blur=0), [(7, 2)]),
    "line": (lambda x: precise(x, references.gaussian(3, 1), blur=0), [(2, 5, 1)]),
    "distance": (lambda x, y: wasserstein_distance(ragged(x), y), [(7, 2), (1, 5, 2)]),
    "cost": (partial(costs, blur=0.5), [(2, 4, 2)]),
    "exact cost": (partial(costs, blur=0), [(2, 4, 2)]),
}


@pytest.fixture(params=CASES)
def case(request):
    """A function and its inputs. The sines make each input's tangent depend on the input."""
    function, shapes = CASES[request.param]
    return lambda *inputs: function(*map(torch.sin, inputs)).sin(), positive(*shapes)


def loss_of(function):
    return lambda *inputs: function(*inputs).square().sum()


def test_first_derivatives_match_finite_differences_in_both_modes(case):
    function, inputs = case
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)


def test_second_derivatives_match_finite_differences(case):
    function, inputs = case
    inputs = [x.requires_grad_() for x in inputs]
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_jacobians_match_the_backward_pass(case):
    function, inputs = case
    expected, every = torch.autograd.functional.jacobian(function, inputs), (*range(len(inputs)),)
    assert all(each.any() for each in expected)
    assert_close(func.jacrev(function, every)(*inputs), expected)
    assert_close(func.jacfwd(function, every)(*inputs), expected)


def test_all_four_hessians_agree(case):
    loss, (x, *rest) = loss_of(case[0]), case[1]
    expected = func.jacrev(func.jacrev(loss))(x, *rest)
    assert expected.any()
    for outer, inner in [("jacfwd", "jacrev"), ("jacrev", "jacfwd"), ("jacfwd", "jacfwd")]:
        assert_close(getattr(func, outer)(getattr(func, inner)(loss))(x, *rest), expected)


@pytest.mark.parametrize("mode", ["grad", "jacfwd"])
def test_third_derivatives_match_finite_differences(mode):
    function, shapes = CASES["clouds"]
    inputs, moves, derive = positive(*shapes), positive(*shapes), getattr(func, mode)

    def along(t):
        return loss_of(function)(*(x + t * dx for x, dx in zip(inputs, moves, strict=True)))

    second, zero = derive(derive(along)), torch.zeros((), dtype=torch.float64)
    expected = (second(zero + 1e-4) - second(zero - 1e-4)) / 2e-4
    assert_close(derive(second)(zero), expected, rtol=1e-4, atol=0)


def test_vmap_over_any_input_gives_each_members_values_and_gradients(case):
    function, inputs = case
    both = func.grad_and_value(loss_of(function), (*range(len(inputs)),))
    for k, x in enumerate(inputs):
        members = torch.stack([x, x * 0.9, torch.rand_like(x) + 0.3], -1)
        dims = tuple(-1 if place == k else None for place in range(len(inputs)))
        gradients, values = func.vmap(both, dims)(*inputs[:k], members, *inputs[k + 1 :])
        for member in range(3):
            expected = both(*inputs[:k], members[..., member], *inputs[k + 1 :])
            assert_close((tuple(each[member] for each in gradients), values[member]), expected)


def test_per_sample_gradients_of_a_network_in_float32():
    layer = LOTEmbedding(references.gaussian(8), learnable=True)
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), layer, torch.nn.Linear(16, 1))
    parameters, x = dict(net.named_parameters()), torch.randn(4, 30, 3)
    gradient = func.grad(lambda given, one: func.functional_call(net, given, one[None]).sum())
    found = func.vmap(gradient, (None, 0))(parameters, x)
    for row in range(4):
        expected = torch.autograd.grad(net(x[row, None]).sum(), list(parameters.values()))
        assert_close(tuple(each[row] for each in found.values()), expected, atol=1e-4, rtol=1e-3)


def test_a_gradient_penalty_in_float32_is_that_of_float64():
    def penalty_gradient(images, **options):
        images.requires_grad_()
        score = lot_embedding(images, references.gaussian(20), **options).sin().sum()
        (slope,) = torch.autograd.grad(score, images, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), images)[0]

    images = torch.rand(3, 1, 8, 8) * (torch.rand(3, 1, 8, 8) > 0.3)
    expected = penalty_gradient(images.double(), tol=1e-10)
    assert (penalty_gradient(images) - expected).norm() < 0.02 * expected.norm()


def test_a_compiled_forward_mode_is_not_zero():
    layer, x = LOTEmbedding(references.gaussian(5), learnable=True), torch.randn(2, 9, 2)
    torch.compiler.reset()
    shifted = torch.compile(
        lambda x: func.jvp(layer, (x,), (torch.ones_like(x),)), backend="aot_eager"
    )
    assert_close(shifted(x)[1], torch.full((2, 10), 5**-0.5))


def test_what_has_no_derivative_raises_in_forward_mode():
    x, reference = torch.rand(4, 6, 2), references.gaussian(3)
    with pytest.raises(ValueError, match=r"blur=0.*weights or pixels"):
        func.jacfwd(lambda a: lot_embedding(x, reference, a, blur=0))(torch.rand(4, 6))
    with pytest.raises(ValueError, match=r"blur=0.*reference's points"):
        func.jacfwd(lambda y: lot_embedding(x, y, blur=0))(torch.rand(3, 2))
    with pytest.raises(ValueError, match="weight 0"):
        func.jacfwd(lambda b: lot_embedding(x, Measures(reference.points, b)))(torch.eye(3)[:1])
    model = PGA(1, 3).fit(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        for function in (model, model.times, model.residual, model.loss):
            with pytest.raises(RuntimeError, match="no derivative"):
                function(dual)
        with pytest.raises(RuntimeError, match="no derivative"):
            _ = LOTEmbedding(reference).transport(dual).plan


def test_forward_mode_refuses_a_problem_past_its_limit():
    layer, x = LOTEmbedding(references.gaussian(512), blur=1), torch.randn(1, 40_000, 2)
    with pytest.raises(ValueError, match="16,777,216 pairs"):
        func.jvp(layer, (x,), (x,))


@pytest.mark.parametrize("dim", [1, 2])
def test_an_exact_plan_is_found_once(dim, monkeypatch):
    solves, solve = [], exact.optimal_plan
    for module in (exact, distance):
        monkeypatch.setattr(module, "optimal_plan", lambda *x: solves.append(1) or solve(*x))
    whole = direct.run_forward
    monkeypatch.setattr(direct, "run_forward", lambda *x: solves.append(1) or whole(*x))
    x = torch.randn(2, 9, dim, requires_grad=True)
    result = LOTEmbedding(references.gaussian(4, dim), blur=0).transport(x)
    (result.maps.sum() + result.cost.sum() + result.plan.sum()).backward()
    wasserstein_distance(x, torch.randn(2, 5, dim)).sum().backward()
    assert len(solves) == 2


@pytest.mark.parametrize("blur", [None, 0])
def test_an_exported_layer_has_both_modes_or_raises(blur):
    layer, x = LOTEmbedding(references.gaussian(5), blur=blur), torch.randn(2, 9, 2)
    exported, ones = torch.export.export(layer, (x,)).module(), torch.ones_like(x)
    with forward_ad.dual_level():
        shifted = forward_ad.unpack_dual(exported(forward_ad.make_dual(x, ones))).tangent
    assert_close(shifted, torch.full((2, 10), 5**-0.5))
    with pytest.raises(RuntimeError, match="exported"):
        func.jvp(exported, (x,), (ones,))
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).sin().sum(), x) for each in (exported, layer)))


def test_a_pixel_on_the_centre_of_mass_has_a_bounded_second_derivative():
    layer, image = LOTEmbedding(references.gaussian(12), blur=0.3), torch.ones(1, 1, 5, 5) / 3
    assert func.hessian(lambda x: layer(x).sin().sum())(image).norm() < 100


def test_weights_stay_in_the_graph_when_there_are_no_points():
    weights, layer = (
        torch.ones(0, requires_grad=True),
        LOTEmbedding(torch.randn(4, 2), on_empty="zeros"),
    )
    features = layer(torch.zeros(0, 2), weights, index=torch.zeros(0).long(), batch_size=2)
    assert torch.autograd.grad(features.sum(), weights)[0].shape == (0,)


def test_a_tolerance_fit_for_gradcheck_is_met_on_equal_shares():
    layer = LOTEmbedding(references.gaussian(12), tol=1e-12)
    assert layer.transport(torch.randn(6, 12, 2).double()).converged.all()


def test_a_decomposed_program_has_gradients_and_refuses_forward_mode():
    layer, x = LOTEmbedding(references.gaussian(5)), torch.randn(2, 9, 2)
    program = torch.export.export(layer, (x,)).run_decompositions().module()
    with pytest.raises(RuntimeError, match="forward mode"):
        func.jvp(program, (x,), (x,))
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).sin().sum(), x) for each in (program, layer)))
