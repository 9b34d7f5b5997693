"""The unbalanced layer: its definition, its laws, and the modules on top of it."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.oracles import pot_cost, pot_unbalanced, support
from tests.training import trainer
from torch_lot import LOTEmbedding, Measures, TangentPCA, UnbalancedEmbedding, plot, references
from torch_lot.functional import unbalanced_embedding
from torch_lot.lightning import CloudDataModule, LOTClassifier, LOTRegressor
from torch_lot.sklearn import LOTTransformer

seeds = st.integers(0, 2**16)
CORNERS = torch.tensor([[500.0, 0.0], [540.0, 0.0], [500.0, 40.0]])


def populations(*counts):
    return CORNERS.repeat_interleave(torch.tensor(counts), 0) + torch.randn(sum(counts), 2)


def shares(measures):
    """The mass ``(B, 3)`` that is nearest to each corner."""
    nearest = torch.cdist(measures.points, CORNERS[None]).argmin(2)
    return torch.zeros(len(measures), 3).scatter_add(1, nearest, measures.weights)


def study(count=24):
    """Two groups that differ only in the sizes of their populations, far from the origin."""
    labels = np.arange(count) % 2
    return [populations(30 + 30 * k, 60 - 30 * k, 30) for k in labels], labels


@given(seeds)
def test_a_long_reach_gives_the_balanced_displacement(seed):
    torch.manual_seed(seed)
    reference, x = references.gaussian(12), torch.randn(1, 30, 2, dtype=torch.float64)
    size = (reference.points - reference.points.mean(1)).norm(dim=2).mean()
    x = x * size / (x - x.mean(1)).norm(dim=2).mean() + 1  # so that the two blurs are one length
    moves = LOTEmbedding(reference, tol=1e-6)(x).view(12, 2) - reference.points[0] / 12**0.5
    layers = (UnbalancedEmbedding(reference, reach=reach, tol=1e-6) for reach in (3, 30, 300))
    gaps = [(layer(x).view(12, 3)[:, :2] - moves).norm() for layer in layers]
    assert gaps[0] > 10 * gaps[1] > 100 * gaps[2]
    assert gaps[2] < 1e-3


@given(seeds, st.sampled_from([0.3, 1.0, 5.0]))
def test_the_distance_between_single_points_has_its_closed_form(seed, reach):
    torch.manual_seed(seed)
    start, ends = torch.randn(1, 3), torch.randn(2, 1, 3)
    layer = UnbalancedEmbedding(start, reach=reach, blur=0.1)
    moves = ends[:, 0] - start
    moved = (-moves.square().sum(1) / 2 / (2 * reach**2 + 0.01)).exp()
    lengths = (moved[0] * moves[0] - moved[1] * moves[1]).square().sum()
    expected = (lengths + 2 * reach**2 * moved.diff().square()).sqrt()
    assert_close(torch.pdist(layer(ends)), expected, atol=1e-5, rtol=1e-4)


@given(seeds, st.floats(1e-3, 1e3))
def test_keep_mass_scales_by_a_root(seed, factor):
    torch.manual_seed(seed)
    images, reference = torch.rand(3, 2, 6, 6), references.gaussian(9)
    plain, kept = (UnbalancedEmbedding(reference, keep_mass=k, channels=2) for k in (False, True))
    expected = plain(images).view(3, 2, -1) * (factor * images.sum((2, 3)))[..., None].sqrt()
    assert_close(kept(images * factor), expected.flatten(1), atol=4e-3 * factor**0.5, rtol=1e-3)
    twin = unbalanced_embedding(images, reference, keep_mass=True, channels=2)
    assert_close(twin, kept(images))


@given(seeds, st.sampled_from([1e-20, 1e-3, 7.0, 1e20]))
def test_moving_and_scaling_both_sides_scales_the_features(seed, unit):
    torch.manual_seed(seed)
    x, y = torch.randn(2, 20, 2), torch.randn(8, 2)
    moved = unbalanced_embedding((x + 5) * unit, (y + 5) * unit) / unit
    assert_close(moved, unbalanced_embedding(x, y), atol=3e-3, rtol=0)


def test_the_inverse_restores_each_populations_mass():
    x = torch.stack([populations(90, 20, 10), populations(12, 48, 60)])
    layer = UnbalancedEmbedding(populations(6, 6, 6), reach=0.3, blur=0.03, keep_mass=True)
    back = layer.inverse(layer(x))
    assert_close(shares(back), shares(Measures(x)), atol=0.005, rtol=0)
    assert_close(back.mass, torch.tensor([120.0, 120.0]).double(), atol=0, rtol=0.03)
    moved = layer.transport(x)
    assert_close(back.points, moved.maps[:, 0])
    assert_close(back.weights, moved.growth[:, 0] / 18, atol=0.002, rtol=0)


def test_images_come_back_with_their_sizes(mnist):
    images = mnist[0][:8].float()
    layer = UnbalancedEmbedding(references.template(mnist[0][:64]), keep_mass=True)
    back = layer.inverse(layer(images)).to_images((28, 28))
    assert_close(back.sum((1, 2, 3)), images.sum((1, 2, 3)), atol=0, rtol=0.08)
    assert (back - images).norm() < 0.3 * images.norm()


def test_any_features_have_a_finite_inverse():
    layer, z = UnbalancedEmbedding(references.gaussian(9)), torch.randn(50, 27, requires_grad=True)
    back = layer.inverse(z * torch.logspace(-30, 3, 27).flip(0))
    (gradient,) = torch.autograd.grad(back.mass.sum() + back.points.sum(), z)
    assert back.mass.isfinite().all()
    assert gradient.isfinite().all()
    assert not layer.inverse(torch.zeros(1, 27)).mass.any()


def test_a_transport_has_the_plan_and_its_cost():
    x, two = Measures.from_list([torch.randn(9, 2), torch.randn(14, 2)]), torch.randn(2, 6, 2)
    moved = UnbalancedEmbedding(two, blur=0.1, tol=1e-5).transport(x)
    for number, points in enumerate(two):
        plan = torch.tensor(pot_unbalanced(x, Measures(points[None]), 1.0)[1][0]).float()
        assert_close(moved.plan[0, number, :9], plan, atol=1e-4, rtol=0)
        cost = (plan * torch.cdist(x[0].points[0], points).square()).sum() / plan.sum()
        assert_close(moved.cost[0, number], cost, atol=0, rtol=1e-3)
    long = UnbalancedEmbedding(two[0], reach=300, blur=0.01).transport(x).cost[1, 0]
    assert long == pytest.approx(pot_cost(support(x, 1), support(Measures(two[:1]))), rel=0.01)


def test_the_state_holds_all_that_changes_the_features():
    x, first = torch.randn(2, 9, 2), torch.randn(5, 2)
    saved = UnbalancedEmbedding(first, reach=0.4, blur=0.2, keep_mass=True)
    saved.set_reference(first + 0.1)
    other = UnbalancedEmbedding(torch.randn(5, 2))
    other.load_state_dict(saved.state_dict())
    assert (other.reach, other.keep_mass, other.blur) == (0.4, True, 0.2)
    assert torch.equal(other(x), saved(x))
    assert torch.equal(pickle.loads(pickle.dumps(saved))(x), saved(x))
    with pytest.raises(RuntimeError, match="_extra_state"):
        LOTEmbedding(first).load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": 0}, "reach must be"),
        ({"reach": math.inf}, "LOTEmbedding"),
        ({"reach": None}, "reach must be"),
        ({"reach": torch.tensor(1.0)}, "plain number"),
        ({"blur": 0}, "no exact solver"),
        ({"keep_mass": True, "log_mass": True}, "leave keep_mass out"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        UnbalancedEmbedding(torch.randn(5, 2), **options)
    with pytest.raises(ValueError, match=message):
        unbalanced_embedding(torch.randn(1, 5, 2), torch.randn(5, 2), **options)


def test_options_that_cannot_be_obeyed_are_refused():
    for build in (LOTClassifier, TangentPCA):
        with pytest.raises(ValueError, match="give a reach"):
            build(keep_mass=True)
    with pytest.raises(ValueError, match="reach does not apply"):
        LOTClassifier(reference="sliced", reach=1)
    with pytest.raises(ValueError, match="UnbalancedEmbedding"):
        LOTEmbedding(torch.randn(5, 2)).reach = 1.0


def test_tangent_pca_finds_growth_without_movement():
    clouds, labels = study()
    model = TangentPCA(2, 12, reach=0.3).fit(clouds)
    assert model.explained_variance_ratio[0] > 0.9
    assert abs(np.corrcoef(model(clouds)[:, 0], labels)[0, 1]) > 0.99
    ends = model.geodesic(0, [0.25, 0.75])  # one deviation to each side: the two groups
    found = shares(ends)[shares(ends)[:, 0].argsort()]
    assert_close(found, torch.tensor([[0.25, 0.5, 0.25], [0.5, 0.25, 0.25]]), atol=0.02, rtol=0)
    assert ends.points.diff(dim=0).norm(dim=2).max() < 1
    other = TangentPCA(2)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(clouds), model(clouds))


@pytest.mark.parametrize("reference", ["gaussian", "kmeans"])
def test_models_take_a_reach_and_their_checkpoints_keep_it(reference, tmp_path):
    (clouds, labels), fitter = study(), trainer()
    model = LOTClassifier(2, reference, size=12, reach=0.5, keep_mass=True, head="lda")
    fitter.fit(model, CloudDataModule(list(zip(clouds, labels, strict=True))))
    new, answers = study(10)
    assert model(new).argmax(1).tolist() == answers.tolist()
    fitter.save_checkpoint(path := tmp_path / "model.ckpt")
    assert_close(LOTClassifier.load_from_checkpoint(path, weights_only=True)(new), model(new))
    with pytest.raises(ValueError, match=r"has reach=0\.5"):
        LOTClassifier.load_from_checkpoint(path, reach=2.0)
    assert isinstance(LOTRegressor(reach=1.0).embedding, UnbalancedEmbedding)


def test_the_transformer_names_its_features_and_gives_weighted_tables_back():
    tables = [pd.DataFrame(x.numpy(), columns=["a", "b"]) for x in study(6)[0]]
    transformer = LOTTransformer(size=12, reach=0.3).fit(tables)
    assert list(transformer.get_feature_names_out()[:4]) == ["a_0", "b_0", "matched_0", "a_1"]
    points, weights = transformer.inverse_transform(transformer.transform(tables))[1]
    back = Measures(torch.tensor(points.to_numpy()).float()[None], torch.tensor(weights)[None])
    assert_close(shares(back), torch.tensor([[0.5, 0.25, 0.25]]), atol=0.02, rtol=0)


def test_the_picture_of_columns_sees_growth():
    """The groups trade mass between two populations that differ in the first column alone."""
    clouds, labels = study()
    layer = UnbalancedEmbedding(populations(4, 4, 4), reach=0.1, blur=0.03)
    bars, curves, *_ = plot.separation(layer.inverse(layer(clouds)), labels).axes
    assert bars.patches[0].get_width() > 0.9
    means = [line.get_xdata() for line in curves.lines if line.get_linewidth() == 2]
    assert [(each < 520).mean() for each in means] == pytest.approx([0.5, 0.75], abs=0.03)


@pytest.mark.parametrize("reach", [0.3, 1])
def test_a_population_that_only_widens_has_not_grown(reach):
    def sample(width):
        return torch.cat([torch.randn(300, 10) / 2 - 2, torch.randn(300, 10) * width + 2])

    reference = references.kmeans([sample(1), sample(1.3)], 20)
    growth = UnbalancedEmbedding(reference, reach=reach).transport([sample(1), sample(1.3)]).growth
    broad = reference.weights[0] * (reference.points[0, :, 0] > -0.5)
    assert_close(growth[:, 0] @ broad, torch.tensor([0.5, 0.5]), atol=0.01, rtol=0)


def test_tables_come_back_with_the_mass_that_was_kept():
    transformer = LOTTransformer(size=12, reach=1.0, keep_mass=True).fit(clouds := study(4)[0])
    back = transformer.inverse_transform(transformer.transform(clouds))
    assert [weights.sum() for _, weights in back] == pytest.approx([120] * 4, rel=0.05)


def test_the_command_finds_modes_of_growth(run):
    assert "Shares of the variance" in run(
        "pga", "--model.reach=0.5", "--model.size=9", "--data.per_class=5"
    )
