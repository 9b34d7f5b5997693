import itertools
import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from tests.oracles import pot_cost, pot_plan, support
from torch_lot import PGA, Measures, TangentPCA, project_to_optimal, references


def family(kind, count=30):
    """Clouds made from one shape, and the parameters whose PCA their components must be."""
    shape = references.gaussian(24).points.double()
    parameters = torch.randn(count, 2, dtype=torch.float64) * torch.tensor([0.3, 0.1])
    if kind == "shifts":
        return shape + parameters[:, None], parameters
    return shape * (2 + parameters[:, None]), parameters * shape[0].square().mean(0).sqrt()


def rotated(degrees=140, count=24):
    angles = torch.linspace(0, math.radians(degrees), count)
    turns = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], 1).view(-1, 2, 2)
    return references.gaussian(40).points * torch.tensor([1, 0.05]) @ turns


def pot_residual(data, ends, weights):
    """The mean squared W2 to the curve between two supports, over a fine grid of times."""
    curve = Measures(
        torch.lerp(*ends, torch.linspace(0, 1, 41).to(ends)[:, None, None]), weights.expand(41, -1)
    )
    frames = [support(curve, k) for k in range(41)]
    return np.mean([min(pot_cost(support(data, i), z) for z in frames) for i in range(len(data))])


@pytest.fixture(scope="module")
def twos(mnist):
    data = Measures.from_images(mnist[0][mnist[1] == 2][:40])
    return data, PGA(3, 40).fit(data)


@pytest.mark.parametrize("kind", ["shifts", "scalings"])
@pytest.mark.parametrize("start", ["pca", "random", "tangent"])
def test_known_answers(kind, start):
    data, parameters = family(kind)
    model = (TangentPCA(2, 24) if start == "tangent" else PGA(2, 24, init=start)).fit(data)
    truth = PCA(2).fit(parameters)
    scores, expected = model(data), torch.tensor(truth.transform(parameters.numpy()))
    torch.testing.assert_close(
        scores * (scores * expected).sum(0).sign(), expected, atol=2e-3, rtol=0
    )
    if start == "tangent":
        assert model.explained_variance.tolist() == pytest.approx(truth.explained_variance_)
        assert model.explained_variance_ratio.tolist() == pytest.approx(
            truth.explained_variance_ratio_
        )
    else:
        assert model.residuals.tolist() == pytest.approx(
            expected.square().mean(0).flip(0), rel=1e-3
        )


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_fitting_needs_no_tuning_in_any_units(unit):
    data = rotated().double()
    expected = PGA(1, 40).fit(data).residuals
    torch.testing.assert_close(
        PGA(1, 40).fit(data * unit).residuals / unit**2, expected, rtol=0.03, atol=0
    )


def test_tangent_geodesics_span_two_deviations_and_scores_are_not_clipped():
    data, _ = family("shifts")
    model = TangentPCA(1, 24).fit(data)
    scores = model(model.geodesic(0, torch.tensor([0, 0.5, 1, 2])))[:, 0]
    assert (scores / model.deviations).tolist() == pytest.approx([-2, 0, 2, 6], abs=1e-6)
    assert model.times(model.geodesic(0, [0.25, 2]))[:, 0].tolist() == pytest.approx([0.25, 1])


def test_both_ends_are_optimal_maps(twos):
    model, weights = twos[1], twos[1].reference.weights
    for field in torch.cat([-model.v1, model.v2]).detach():
        cost = pot_cost(
            support(model.reference), support(Measures(model.reference.points + field, weights))
        )
        assert cost >= 0.999 * (weights[0] @ field.square().sum(1)) > 0


def test_components_are_orthogonal(twos):
    directions = torch.nn.functional.normalize((twos[1].v1 + twos[1].v2).flatten(1))
    assert (directions @ directions.T - torch.eye(3)).abs().max() < 0.05


def test_times_find_points_of_the_curve(twos):
    times = torch.tensor([0.0, 0.1, 0.37, 0.8, 1.0])
    torch.testing.assert_close(
        twos[1].times(twos[1].geodesic(1, times))[:, 1], times, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["digits", "rotations"])
def test_the_residual_is_pots_and_below_projected_tangent_pcas(name, twos):
    data = twos[0] if name == "digits" else Measures(rotated())
    model = twos[1] if name == "digits" else PGA(1, 40).fit(data)
    reference, weights = model.reference, model.reference.weights
    ends = TangentPCA(1, reference=reference).fit(data).geodesic(0, [0, 1]).points
    linear = pot_residual(data, project_to_optimal(reference, ends), weights)
    ours = pot_residual(data, model.geodesic(0, [0, 1]).points.detach(), weights)
    assert model.residuals[0].item() == pytest.approx(ours, rel=0.02)
    assert ours <= linear * (1 if name == "digits" else 0.8)


@pytest.mark.parametrize("seed", range(5))
def test_proposition_1_no_optimal_map_is_nearer_than_the_barycentric_projection(seed):
    """For an optimal map ``T``, Definition 1 is ``sum_ij P_ij |x_i - T_j|^2`` on the plan."""
    torch.manual_seed(seed)
    reference = Measures(torch.randn(1, 5, 2, dtype=torch.float64), torch.rand(1, 5) + 0.3)
    moved = reference.points[0] + 2 * torch.randn(5, 2)
    weights = reference.weights
    plan = torch.tensor(pot_plan(support(Measures(moved[None], weights)), support(reference), 0))

    def is_optimal(maps):
        cost = pot_cost(support(reference), support(Measures(maps[None], weights)))
        return cost > weights[0] @ (maps - reference.points[0]).square().sum(1) - 1e-12

    def distance(maps):
        return (plan * torch.cdist(moved, maps).square()).sum()

    projected = project_to_optimal(reference, moved)
    assert is_optimal(projected)
    assert not is_optimal(moved)
    rivals = [projected + size * torch.randn(5, 2) for size in (1e-3, 0.1, 1) for _ in range(60)]
    rivals += [moved[list(order)] for order in itertools.permutations(range(5))]
    rivals = list(filter(is_optimal, rivals))
    assert len(rivals) > 10
    assert all(distance(projected) <= distance(rival) + 1e-12 for rival in rivals)


def test_mini_batches_come_close_to_the_full_batch():
    data = rotated(count=96)
    full, batched = (PGA(1, 40, batch_size=size).fit(data) for size in (96, 32))
    assert batched.residuals < 1.15 * full.residuals


def test_autograd_trains_the_parameters():
    data, _ = family("shifts")
    model = PGA(1, 24, init="random", max_steps=0).fit(data)
    optimiser, before = torch.optim.Adam(model.parameters(), 0.03), model.residual(data)
    for _ in range(25):
        optimiser.zero_grad()
        model.loss(data).sum().backward()
        optimiser.step()
        model.constrain_()
    assert model.residual(data) < before / 3


@pytest.mark.parametrize("kind", [PGA, TangentPCA])
def test_a_fitted_model_round_trips_through_its_state(kind):
    data, _ = family("shifts", 8)
    fitted, fresh = kind(2, 24).fit(data), kind(2, 24)
    with pytest.raises(RuntimeError, match="not fitted"):
        fresh(data)
    fresh.load_state_dict(fitted.state_dict())
    assert torch.equal(fresh(data), fitted(data))
    with pytest.raises(ValueError, match="n_components=2, not 3"):
        kind(3, 24).load_state_dict(fitted.state_dict())


@pytest.mark.parametrize("kind", [PGA, TangentPCA])
def test_identical_measures_have_no_components(kind):
    data = torch.randn(1, 9, 2).repeat(4, 1, 1)
    assert kind(2, 9).fit(data)(data).abs().max() < 1e-6


def test_a_reference_far_from_the_data_is_pointed_out():
    with pytest.warns(UserWarning, match="references.barycenter") as caught:
        PGA(1, reference=references.gaussian(9)).fit(family("shifts", 8)[0] + 5)
    assert caught[0].filename == __file__


def test_fitting_works_in_inference_mode():
    data, _ = family("shifts", 8)
    with torch.inference_mode():
        residuals = PGA(1, 24).fit(data).residuals
    assert torch.equal(residuals, PGA(1, 24).fit(data).residuals)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fitting_on_cuda_agrees_with_the_cpu():
    data, _ = family("shifts")
    model = PGA(2, 24).fit(data.cuda())
    torch.testing.assert_close(model(data.cuda()).cpu(), PGA(2, 24).fit(data)(data))
    assert model.geodesic(0, [0.5]).to_images((8, 8)).is_cuda


@pytest.mark.parametrize("kind", [PGA, TangentPCA])
def test_an_interrupted_fit_leaves_the_old_model_whole(kind, monkeypatch):
    data = family("shifts")[0].float()
    model = kind(1, 24).fit(data)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.linalg, "svd", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(data.double() * 3)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_reorderings_of_one_cloud_have_no_variance(dtype, offset):
    cloud = torch.randn(50, 2, dtype=dtype) + offset
    model = TangentPCA(3, 20).fit(torch.stack([cloud[torch.randperm(50)] for _ in range(8)]))
    assert not model.explained_variance_ratio.any()
    assert not model.deviations.any()
