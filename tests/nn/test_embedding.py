import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.oracles import pot_cost, support
from torch_lot import LOTEmbedding, Measures, references, wasserstein_distance
from torch_lot.functional import lot_embedding
from torch_lot.kernels.interface import Batch
from torch_lot.measures import Storage
from torch_lot.ops import dispatch
from torch_lot.solvers.settings import Settings


def test_features_are_ordered_by_channel_reference_point_and_axis():
    reference = Measures(torch.randn(2, 5, 2), torch.rand(2, 5) + 0.5)
    layer, images = LOTEmbedding(reference, channels=3), torch.rand(4, 3, 6, 7)
    features = layer(images)
    assert features.shape == (4, layer.out_features)
    for channel in range(3):
        for number in range(2):
            maps = LOTEmbedding(reference[number]).transport(images[:, channel, None]).maps[:, 0]
            expected = maps * (reference.weights[number, :, None] / 2).sqrt()
            torch.testing.assert_close(features.view(4, 3, 2, 5, 2)[:, channel, number], expected)
    torch.testing.assert_close(lot_embedding(images, reference, channels=3), features)


def test_a_changed_reference_is_noticed():
    layer, x, other = LOTEmbedding(references.gaussian(9)), torch.randn(2, 30, 2), torch.randn(9, 2)
    layer(x)
    layer.reference_points.data.copy_(other)
    assert torch.equal(layer(x), LOTEmbedding(other)(x))


def test_log_mass_is_the_size_or_the_total_weight():
    layer = LOTEmbedding(references.gaussian(4), log_mass=True)
    clouds = [torch.randn(3, 2), torch.randn(20, 2)]
    assert layer(clouds)[:, -1].exp().tolist() == pytest.approx([3, 20])
    assert layer(torch.full((1, 1, 4, 4), 255, dtype=torch.uint8))[0, -1].exp() == pytest.approx(
        4080
    )


def test_the_inverse_returns_clouds_of_the_references_size():
    clouds, reference = torch.randn(3, 12, 2), Measures(torch.randn(2, 12, 2))
    layer = LOTEmbedding(reference, blur=0, log_mass=True)
    back = layer.inverse(layer(clouds))
    assert back.points.shape == (3, 24, 2)
    assert all(pot_cost(support(back, k), support(Measures(clouds), k)) < 1e-10 for k in range(3))


def test_interpolated_embeddings_are_the_geodesic_from_the_reference():
    ends = torch.randn(2, 15, 2, dtype=torch.float64)
    layer = LOTEmbedding(ends[0], blur=0)
    quarter = layer.inverse(torch.lerp(*layer(ends), 0.25)[None])
    first, second = (support(Measures(ends), k) for k in (0, 1))
    assert pot_cost(support(quarter), first) == pytest.approx(pot_cost(first, second) / 16)


def test_a_learnable_reference_learns():
    layer, x = LOTEmbedding(torch.randn(2, 6, 2), learnable=True, blur=0.5), torch.randn(8, 30, 2)
    goal = LOTEmbedding(torch.randn(2, 6, 2), blur=0.5)(x)
    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    losses = []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append(nn.functional.mse_loss(layer(x), goal))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 20


def test_copies_pickles_states_and_double_keep_the_layer():
    layer, x = LOTEmbedding(torch.randn(6, 2), blur=0.3, learnable=True), torch.randn(2, 9, 2)
    loaded = LOTEmbedding(references.gaussian(6), blur=0.3)
    loaded.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert torch.equal(twin(x), layer(x))
    torch.testing.assert_close(layer(x).double(), layer.double()(x.double()), atol=1e-3, rtol=0)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(3, 2)
        self.pool = LOTEmbedding(torch.randn(2, 5, 2), learnable=True, log_mass=True)

    def forward(self, x, **options):
        return self.pool(self.encode(x) if x.dim() < 4 else x, **options)


def outcome(function, model, x, **options):
    features = function(x, **options)
    return features, torch.autograd.grad(features.square().sum(), model.pool.reference_points)


FORMS = {
    "mask": lambda n: (torch.randn(n, 20, 3), {"mask": torch.rand(n, 20) > 0.3}),
    "index": lambda n: (torch.randn(9 * n, 3), {"index": torch.arange(9 * n) % n, "batch_size": n}),
    "images": lambda n: (torch.rand(n, 1, 6, 6), {}),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS)
def test_it_compiles_to_one_graph(form, backend):
    torch.compiler.reset()
    model = Pool()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (3, 5):
        x, options = FORMS[form](rows)
        expected = outcome(model, model, x, **options)
        torch.testing.assert_close(
            outcome(compiled, model, x, **options), expected, atol=5e-3, rtol=1e-2
        )
    with pytest.raises(ValueError, match="not finite"):
        compiled(x * torch.nan, **options)


@pytest.mark.parametrize("function", [lot_embedding, wasserstein_distance])
def test_the_functions_compile_to_one_graph(function):
    torch.compiler.reset()
    inputs = torch.randn(2, 30, 1, requires_grad=True), torch.randn(1, 40, 1, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    found = (
        torch.autograd.grad(each(*inputs).sin().sum(), inputs) for each in (compiled, function)
    )
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    model, x = Pool(), torch.randn(3, 20, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 4, 12])])
def test_the_operator_passes_opcheck(offsets):
    shape = (2, 6) if offsets is None else (12,)
    points, weights, reference = (
        torch.rand(each, requires_grad=True) for each in ((*shape, 2), shape, (1, 4, 2))
    )
    batch = Batch(Storage(points, weights, offsets), Storage(reference, torch.ones(1, 4), None))
    arguments = *dispatch.make_arguments(batch, torch.float32, Settings()).flatten(), True
    assert set(torch.library.opcheck(torch.ops.torch_lot.solve_transport, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize(
    "options",
    [
        {"blur": -1},
        {"backend": "pot"},
        {"tol": 0},
        {"max_iter": 0},
        {"on_empty": "skip"},
        {"channels": 1.5},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LOTEmbedding(references.gaussian(4), **options)


def test_settings_can_be_changed_and_are_checked():
    layer, x = LOTEmbedding(references.gaussian(9)), torch.randn(2, 30, 2)
    layer.blur = 0.5
    assert layer.blur == 0.5
    assert torch.equal(layer(x), LOTEmbedding(references.gaussian(9), blur=0.5)(x))
    with pytest.raises(ValueError, match="blur"):
        layer.blur = -1


def test_plan_and_cost_are_those_of_the_time_of_the_solve():
    layer, x = LOTEmbedding(references.gaussian(9), learnable=True), torch.randn(2, 30, 2)
    result = layer.transport(x)
    with torch.no_grad():
        plan, cost = result.plan, result.cost
        x.normal_()
        layer.reference_points.normal_()
    assert torch.equal(result.plan, plan)
    assert torch.equal(result.cost, cost)
    assert result.cost.requires_grad


def test_a_blank_image_has_no_gradient():
    blank = torch.zeros(1, 1, 3, 3, requires_grad=True)
    LOTEmbedding(references.gaussian(9), on_empty="zeros", log_mass=True)(blank).sum().backward()
    assert not blank.grad.any()


def test_sparse_images_are_as_their_lit_pixels():
    images = torch.rand(3, 1, 64, 64) * (torch.rand(3, 1, 64, 64) < 0.01)
    layer = LOTEmbedding(references.gaussian(9), blur=0)
    torch.testing.assert_close(layer(images), layer(Measures.cat([Measures.from_images(images)])))
