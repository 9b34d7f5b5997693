"""Every public module gives the CPU's results on CUDA, real or emulated, and on emulated MPS."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_lot as lot
from experiments.emulation.device import emulate_device
from experiments.emulation.strategy import make_strategy
from tests.phantoms import phantom
from tests.training import digits, trainer
from torch_lot import Measures, functional, plot, references, transforms
from torch_lot.lightning import CloudDataModule, LOTClassifier, LOTRegressor
from torch_lot.nn.moments.store import Store
from torch_lot.pyg import LOTAggregation
from torch_lot.solvers.entropic import backends, keops, plain


def use_device(name):
    return nullcontext() if name == "cuda" and torch.cuda.is_available() else emulate_device(name)


def stepped(function, *inputs):
    """A function's result, and its gradients."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    found = function(*leaves)
    return found, *torch.autograd.grad(found.square().sum(), leaves)


def of_transport(moved, points):
    return moved.maps, moved.plan, moved.cost, moved.converged, moved.apply(points)


def embedded(layer, x, *more):
    """The features and their gradients, and the way back."""
    found = stepped(layer, x, *more)
    back = layer.inverse(found[0].detach())
    own = (
        torch.autograd.grad(layer(x).square().sum(), own) if (own := [*layer.parameters()]) else ()
    )
    return *found, back.points, back.weights, *(each.to(x.device) for each in own)


class Jobs:
    """Each method is a job on one device, and returns tensors."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.labels = device, torch.arange(8) % 2
        self.clouds, self.weights = torch.randn(8, 21, 2).to(device), torch.rand(8, 21).to(device)
        self.images = (torch.rand(8, 1, 9, 9) - 0.3).relu().to(device)
        self.ragged = [self.clouds[k, : 9 + k] for k in range(8)]
        self.start = references.gaussian(10)

    def layer(self, kind=lot.LOTEmbedding, reference=None, **options):
        return kind(self.start if reference is None else reference, **options).to(self.device)

    def lot_embedding(self):
        layer = self.layer(learnable=True, learn_blur=True, log_mass=True)
        mask, index = self.weights > 0.2, (torch.arange(168) % 8).to(self.device)
        forms = layer(self.ragged), layer(self.clouds, mask=mask)
        twin = functional.lot_embedding(self.clouds.flatten(0, 1), self.start, index=index)
        drawn = layer.inverse(layer(self.images)).to_images((9, 9))
        moved = of_transport(layer.transport(self.ragged), self.clouds[0])
        return *embedded(layer, self.clouds, self.weights), *forms, twin, drawn, *moved

    def geomloss(self):
        return embedded(self.layer(backend="geomloss", signed=True), self.images - 0.1)

    def outliers(self):
        far = torch.cat([self.clouds, self.clouds[:, :1] * 1e9], 1)
        return (self.layer().transport(far).maps.clamp(-9, 9),)

    def second_derivatives(self):
        x = self.clouds[:2].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.layer(blur=0.5)(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def exact(self):
        layer, line = self.layer(blur=0), self.layer(reference=references.gaussian(5, 1), blur=0)
        moved = of_transport(layer.transport(self.ragged), self.clouds[0])
        optimal = lot.project_to_optimal(self.start, self.clouds[:, :10])
        return *embedded(layer, self.clouds), *embedded(line, self.clouds[..., :1]), *moved, optimal

    def grids(self):
        images = (
            torch.stack([phantom(28, 1 + k / 3) for k in range(3)])[:, None].to(self.device) + 0.01
        )
        layer = self.layer(reference=references.template(images))
        moved, drawn = layer.transport(images), layer.inverse(layer(images)).to_images((28, 28))
        return *stepped(layer, images[:1]), moved.displacement, moved.volume_change, drawn

    def unbalanced_embedding(self):
        layer = self.layer(lot.UnbalancedEmbedding, keep_mass=True, learnable=True)
        moved = layer.transport(self.ragged)
        twin = functional.unbalanced_embedding(self.images, self.start)
        return *embedded(layer, self.clouds, self.weights), moved.growth, moved.cost, twin

    def sliced_embedding(self):
        layer = self.layer(lot.SlicedEmbedding, 2, slices=4, quantiles=5, learnable=True)
        drawn = layer.inverse(layer(self.images), (9, 9))
        return *stepped(layer, self.clouds, self.weights), layer(self.ragged), drawn

    def lot_pool(self):
        pool, index = self.layer(lot.LOTPool, 2, size=4), (torch.arange(168) // 21).to(self.device)
        maps = self.clouds.mT.unflatten(2, (3, 7))
        return *stepped(pool, self.clouds), pool(self.clouds.flatten(0, 1), index), pool(maps)

    def align(self):
        lopsided = self.clouds.exp()
        turned = lot.Align("rotation", lopsided[0].cpu()).to(self.device)(lopsided[:1].flip(2) * -1)
        fitted = lot.Align("rotation").to(self.device).fit(lopsided[:1])(lopsided[:1])
        kinds = [lot.Align(kind)(self.images).points for kind in ("shift", "scale", "shear")]
        return turned.points.square().sum(2), fitted.points.square().sum(2), *kinds

    def edges(self):
        return lot.Edges()(self.images).weights, transforms.RemoveBackground()(self.images[0])

    def wasserstein_distance(self):
        def distance(x, a):
            return lot.wasserstein_distance(Measures(x, a), x[:1].detach() * 2)

        on_a_line = stepped(distance, self.clouds[..., :1], self.weights)
        return *stepped(distance, self.clouds, self.weights), *on_a_line

    def pairwise_wasserstein(self):
        return lot.pairwise_wasserstein(self.ragged), lot.pairwise_wasserstein(
            self.images, self.ragged
        )

    def sinkhorn_divergence(self):
        def loss(x):
            return lot.sinkhorn_divergence(x[:2], x[2:4], blur=0.3)

        return *stepped(loss, self.clouds), *stepped(loss, self.images + 0.1)

    def wasserstein_neighbors(self):
        return (
            lot.WassersteinNeighbors(self.start).to(self.device).fit(self.ragged)(self.clouds, k=3)
        )

    def tangent_pca(self):
        models = [lot.TangentPCA(1, 5, reach=reach).to(self.device) for reach in (None, 1.0)]
        scores = [model.fit(self.ragged)(self.clouds) for model in models]
        drawn = [model.geodesic(0, [0.3, 0.6]).points.to(self.device) for model in models]
        return *scores, *drawn, models[0].times(self.clouds), models[0].residual(self.clouds)

    def pga(self):
        model = lot.PGA(1, 5, max_steps=3).fit(self.clouds)
        (loss := model.loss(self.clouds)).sum().backward()
        slope, scores = model.v1.grad.to(self.device), model.constrain_()(self.clouds)
        return scores, model.residual(self.clouds), model.times(self.clouds), loss, slope

    def doors(self):
        pool, ptr = self.layer(LOTAggregation, 2, size=4), torch.tensor([0, 9, 21]).to(self.device)
        return pool(self.clouds[0], ptr=ptr), transforms.Embed(self.layer())(self.images[0])

    def references(self):
        labelled = references.barycenter(self.ragged, 4, self.labels, weights=self.weights[:, 0])
        return labelled.points, references.kmeans(self.images, 4).points

    def measures(self):
        images, ragged = Measures.from_images(self.images), Measures.from_list(self.ragged)
        both = Measures.cat([images[1:3], ragged[self.labels.bool().to(self.device)]])
        moved = both.moved(torch.tanh).detach()
        drawn = images.to_images((9, 9)), moved.to_images((5, 5))
        return both.points, both.weights, both.mask, both.mass.float(), self.layer()(both), *drawn

    def heads(self):
        """Fitted where the features are, whether or not the module and the labels were there."""
        features, found = self.clouds.flatten(1)[:, :5], []
        for there in ("cpu", self.device):
            for head in (
                lot.Standardize(5),
                lot.LDA(5, 2),
                lot.Ridge(5),
                lot.NearestSubspace(5, 2),
            ):
                found.append(head.to(there).fit(features, self.labels)(features))
                batches = zip(features.split(4), self.labels.to(there).split(4), strict=True)
                found.append(head.to(there).fit_batches(batches)(features))
        return found

    def plots(self):
        layer = self.layer()
        features = layer(self.images)
        plot.transport_map(layer, self.images)
        plot.linear_head(layer, features[:1], features, (9, 9))
        plot.discriminant(layer, features, self.labels.to(self.device), (9, 9))
        plot.separation(layer.inverse(features), self.labels.to(self.device))
        plot.modes(lot.TangentPCA(1, 5).fit(self.images), (9, 9))
        plot.geodesic(layer.inverse(features[:2]))
        return (features,)


JOBS = [name for name in vars(Jobs) if name[0] != "_" and name != "layer"]


@pytest.fixture(params=["cuda", "mps"])
def name(request):
    return request.param


@pytest.mark.parametrize("job", JOBS)
def test_a_device_gives_what_the_cpu_does(job, name):
    expected = getattr(Jobs("cpu"), job)()
    with use_device(name):
        found = getattr(Jobs(name), job)()
        assert [each.device.type for each in found] == [name] * len(expected)
        found = [each.cpu() for each in found]
    for number, (own, right) in enumerate(zip(found, expected, strict=True)):
        assert (own.double() - right.double()).norm() <= 0.02 * right.double().norm(), number


def test_every_public_name_has_a_job():
    others = {"heads": "LDA NearestSubspace Ridge Standardize", "exact": "project_to_optimal"}
    others |= {"": "ConvergenceWarning EmptyMeasureError Transport UnbalancedTransport"}
    covered = {x.replace("_", "").lower() for x in (*JOBS, *" ".join(others.values()).split())}
    names = {each.replace("_", "").lower() for each in lot.__all__}
    assert names - covered == {"asmeasures", "functional"}


def test_the_emulated_device_has_a_devices_rules():
    with emulate_device("mps") as device:
        there = torch.ones(3).to("mps")
        for mistake in (lambda: there + torch.ones(3), there.double, (there * 2).numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        before = device.synchronization_count
        assert there.sum().item() == 3
        assert device.synchronization_count == before + 1


def test_a_batch_of_digits_is_embedded_as_on_the_cpu(mnist):
    images, layer = mnist[0][:128].float(), lot.LOTEmbedding(references.gaussian(70))
    expected = layer(images)
    with use_device("cuda"):
        features = layer.to("cuda")(images.to("cuda"))
        assert (features.cpu() - expected).norm() < 0.003 * expected.norm()


def test_the_torch_solver_makes_few_calls_and_synchronizations(mnist):
    images, layer = mnist[0][:128].float(), lot.LOTEmbedding(references.gaussian(70))
    with emulate_device("cuda") as device:
        images, layer = images.to("cuda"), layer.to("cuda")
        device.call_count = device.synchronization_count = 0
        layer(images)
        assert 0 < device.synchronization_count <= 10
        assert 0 < device.call_count <= 1500


def test_transport_on_a_line_bears_sums_that_decrease():
    def results(weights):
        first, second = (Measures.from_images(x[:, None]) for x in weights)
        moved = lot.LOTEmbedding(second[:1], blur=0).transport(first)
        return lot.wasserstein_distance(first, second), moved.maps, moved.plan

    weights = torch.rand(2, 16, 300) * (torch.rand(2, 16, 300) < 0.5)
    with use_device("cuda"):
        found = [each.cpu() for each in results(weights.to("cuda"))]
    torch.testing.assert_close(found, results(weights))


def test_the_operators_are_kept_out_of_cuda_graphs():
    for name in ("solve_transport", "compute_vjp", "spacing"):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.torch_lot, name).default.tags


def test_keops_without_a_gpu_says_what_to_install_and_auto_does_without(monkeypatch):
    monkeypatch.setattr(backends, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(keops, "has_gpu", lambda: False)
    with emulate_device("cuda"):
        x, layer = (
            torch.randn(2, 9, 2, device="cuda"),
            lot.LOTEmbedding(torch.randn(4, 2)).to("cuda"),
        )
        expected, layer.backend = layer(x), "keops"
        with pytest.raises(RuntimeError, match="nvrtc"):
            layer(x)
        monkeypatch.setattr(keops, "has_gpu", lambda: True)
        monkeypatch.setattr(keops, "solve", Mock(side_effect=plain.solve))
        layer.backend = "auto"
        assert torch.equal(layer(x), expected)
        assert keops.solve.called


def on(name, **options):
    return trainer(max_epochs=2, strategy=make_strategy(name), accelerator="auto", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"learnable": True, "learn_blur": True},
        {"reference": "barycenter", "head": "lda"},
        {"reference": "kmeans", "reach": 1.0, "encoder": nn.PReLU()},
        {"reference": "sliced", "size": 70, "edges": True, "align": "shear", "head": "subspace"},
    ],
)
def test_a_classifier_is_trained_tested_and_saved(name, options, tmp_path):
    with use_device(name):
        model, data, fitter = (
            LOTClassifier(3, **{"size": 9} | options),
            digits(per_class=20),
            on(name),
        )
        fitter.fit(model, data)
        assert fitter.test(model, data, verbose=False)[0]["test_accuracy"] > 0.6
        assert fitter.predict(model, data)
        fitter.save_checkpoint(tmp_path / "model.ckpt")
    assert LOTClassifier.load_from_checkpoint(tmp_path / "model.ckpt", encoder=model.encoder)


@pytest.mark.parametrize("budget", [0, 100, 1000])
def test_features_stay_on_a_cuda_device_within_the_budget(budget):
    features, labels, rows = torch.randn(12, 3), torch.arange(12), torch.tensor([7, 0, 11])
    with use_device("cuda"):
        store = Store(budget)
        for batch in zip(features.to("cuda").split(4), labels.split(4), strict=True):
            store.append(*batch)
        for selection in (rows, slice(2, 9)):
            actual, actual_labels = store.read(selection)
            assert actual.is_cuda == (budget >= features.nbytes)
            assert torch.equal(actual.cpu(), features[selection])
            assert torch.equal(actual_labels, labels[selection])


@pytest.mark.parametrize("head", ["ridge", "linear"])
def test_a_regressor_takes_float64_clouds_and_labels(name, head):
    sizes = np.linspace(1, 3, 40)
    items = [
        (np.random.default_rng(k).normal(size=(30 + k, 2)) * x, x) for k, x in enumerate(sizes)
    ]
    with use_device(name):
        model = LOTRegressor(1, "kmeans", 5, head=head, scale_columns=True)
        on(name).fit(model, data := CloudDataModule(items, test=items, batch_size=4))
        assert on(name).test(model, data, verbose=False)[0]["test_r2"] > 0.5


def test_a_loader_may_yield_tensors_on_the_device(name):
    labels = torch.arange(40) % 2
    clouds = torch.randn(40, 20, 2) + 3 * labels[:, None, None]
    with use_device(name):
        loader = DataLoader(TensorDataset(clouds.to(name), labels.to(name)), batch_size=8)
        on(name).fit(model := LOTClassifier(2, "barycenter", 5, head="lda"), loader)
        assert model.to(name)(clouds.to(name)).argmax(1).tolist() == labels.tolist()
