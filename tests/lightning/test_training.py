"""How the models fit in with Lightning: hooks, loaders, the cache, the schedule and the logs."""

import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

from tests.training import blobs, digits, score, trainer
from torch_lot import Measures, references
from torch_lot.lightning import (
    CloudDataModule,
    ImageDataModule,
    LOTClassifier,
    LOTRegressor,
    PixelClassifier,
    PredictionWriter,
    collate_clouds,
    read_predictions,
    sampling,
)


@pytest.mark.parametrize("head", ["lda", "logistic"])
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
@pytest.mark.parametrize("holder", ["data", "model"])
@pytest.mark.filterwarnings("ignore:You have overridden")
def test_batch_hooks_see_every_image_once(holder, hook, head):
    def flip(self, batch, index):
        return batch[0].flip(2), batch[1]

    kinds = {"data": ImageDataModule, "model": LOTClassifier}
    kinds[holder] = type("Flipping", (kinds[holder],), {hook: flip})
    data, model = kinds["data"]("digits", classes=[6, 9, 2]), kinds["model"](3, size=16, head=head)
    trainer(max_epochs=4).fit(model, data)
    images, labels = data.splits["test"].__getitems__(range(100))
    assert score(model, data) > 0.9
    assert (model(images.flip(2)).argmax(1) == labels).float().mean() > 0.9


def test_a_transform_is_for_all_images_and_an_augmentation_for_training():
    data = digits(transform=v2.RandomHorizontalFlip(1), augment=lambda image: 2 * image)
    for split, factor in (("train", 2), ("val", 1), ("test", 1)):
        expected = factor * digits().splits[split][0][0].flip(3)
        assert torch.equal(data.splits[split][0][0], expected)


def test_features_on_disk_give_the_same_model():
    def fitted(**options):
        torch.manual_seed(0)
        trainer(max_epochs=2).fit(model := LOTClassifier(3, size=9), digits(**options))
        return model.state_dict()

    torch.testing.assert_close(fitted(cache_bytes=1000), fitted(), atol=0, rtol=0)


class Watcher(Callback):
    def __init__(self):
        self.losses, self.rates = [], []

    def on_train_batch_start(self, trainer, model, batch, index):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, model, output, batch, index):
        self.losses += [output["loss"].item()] * len(batch[1])


def test_the_logged_loss_is_the_epochs_mean_and_the_rate_follows_its_schedule():
    fitter = trainer(max_epochs=2, callbacks=(watcher := Watcher()))
    fitter.fit(LOTClassifier(3, size=9, lr=0.1), digits())
    last = watcher.losses[len(watcher.losses) // 2 :]
    assert fitter.callback_metrics["train_loss"].item() == pytest.approx(sum(last) / len(last))
    done = [(step + 0.5) / len(watcher.rates) for step in range(len(watcher.rates))]
    expected = [0.1 * min(20 * each, (1 + math.cos(math.pi * each)) / 2) for each in done]
    assert watcher.rates == pytest.approx(expected)


def test_a_finished_run_goes_on_at_the_rate_of_a_longer_one(tmp_path):
    (fitter := trainer(max_epochs=2)).fit(LOTClassifier(3, size=9), digits())
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    whole, resumed = Watcher(), Watcher()
    for watcher, path in ((whole, None), (resumed, tmp_path / "a.ckpt")):
        model = LOTClassifier(3, size=9, lr=0.01)
        trainer(max_epochs=4, callbacks=watcher).fit(model, digits(), ckpt_path=path)
    assert resumed.rates[1:] == pytest.approx(whole.rates[len(whole.rates) // 2 + 1 :])


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(FloatingPointError, match=r"The loss is (nan|inf)"):
        trainer().fit(PixelClassifier(64, 3, lr=1e37), digits())


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_an_unfitted_model_is_refused(stage):
    with pytest.raises(ValueError, match="not fitted"):
        getattr(trainer(), stage)(LOTClassifier(3, size=9), digits())


@pytest.mark.parametrize("options", [{"head": "lda"}, {"per_class": 1}])
def test_classes_without_samples_work_and_a_bounded_sample_is_held(options, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLES", 16)
    sizes, barycenter = [], references.barycenter
    monkeypatch.setattr(
        "torch_lot.references.recipe.barycenter",
        lambda data, *rest, **more: sizes.append(len(data)) or barycenter(data, *rest, **more),
    )
    model = LOTClassifier(10, "barycenter", 8, dim=3, **options)
    trainer(max_epochs=3).fit(model, CloudDataModule(blobs(200), fixed=True))
    assert score(model, CloudDataModule(test=blobs(40))) > 0.9
    assert 0 < max(sizes) <= 2 * (16 + 32)  # a class's last batch is kept whole


def test_a_loader_with_persistent_workers_loses_no_epoch():
    options = {"collate_fn": collate_clouds, "num_workers": 1, "persistent_workers": True}
    fitter = trainer(max_epochs=2)
    fitter.fit(LOTClassifier(2, "kmeans", 8, dim=3), DataLoader(blobs(40), 10, **options))
    assert fitter.global_step == 8


def test_a_given_reference_is_used_and_restored(tmp_path):
    reference = Measures(torch.randn(2, 6, 3), torch.rand(2, 6) + 1)
    model, fitter = LOTClassifier(2, reference, head="lda"), trainer()
    fitter.fit(model, CloudDataModule(blobs(40)))
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    restored = LOTClassifier.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert torch.equal(restored.embedding.reference_points, reference.points)
    torch.testing.assert_close(restored.embedding.reference.weights, reference.weights)
    assert score(restored, CloudDataModule(test=blobs(40))) > 0.9


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_an_encoder_is_trained_through_the_layer(precision, tmp_path):
    """It starts blind to the one coordinate that differs between the classes."""
    samples = [
        (torch.randn(40, 3) * torch.tensor([1, 1, 1 + 3 * (k % 2)]), k % 2) for k in range(90)
    ]
    encoder = nn.Linear(3, 1, bias=False)
    encoder.weight.data = torch.tensor([[1.0, 0, 0]])
    model = LOTClassifier(2, "barycenter", 8, dim=1, encoder=encoder, encoder_lr=0.1)
    fitter = trainer(max_epochs=10, precision=precision)
    fitter.fit(model, CloudDataModule(samples[:60], fixed=True, batch_size=10))
    fitter.save_checkpoint(path := tmp_path / "a.ckpt")
    restored = LOTClassifier.load_from_checkpoint(path, encoder=nn.Linear(3, 1, bias=False))
    assert score(restored, CloudDataModule(test=samples[60:])) > 0.9
    with pytest.raises(ValueError, match="same encoder again"):
        LOTClassifier.load_from_checkpoint(path)


@pytest.mark.filterwarnings("ignore:.*in eval mode")
def test_a_frozen_encoders_feature_map_is_a_set_that_is_embedded_once():
    encoder, seen, data = nn.Conv2d(1, 4, 5).requires_grad_(False).eval(), [], digits()
    encoder.register_forward_hook(lambda module, given, output: seen.append(len(output)))
    model = LOTClassifier(3, size=8, dim=4, encoder=encoder, head="lda")
    trainer().fit(model, data)
    assert sum(seen) == len(data.splits["train"]) + len(data.splits["val"])
    assert score(model, data) > 0.9
    with pytest.raises(ValueError, match="closed form"):
        LOTClassifier(encoder=nn.Conv2d(1, 2, 3), head="lda")


@pytest.mark.parametrize("head", ["ridge", "linear"])
def test_a_regressor_finds_targets_in_units_of_their_own(head):
    """The shift and the scale of one cloud are linear in its embedding."""
    cloud, (shifts, scales) = torch.randn(30, 2), torch.rand(2, 120) + 1
    targets = torch.stack([1e6 + 1e3 * shifts, 1e-3 * scales], 1)
    samples = list(zip(cloud * scales[:, None, None] + shifts[:, None, None], targets, strict=True))
    model = LOTRegressor(2, size=8, head=head)
    trainer(max_epochs=40).fit(model, CloudDataModule(samples[:100], fixed=True))
    errors = model([x for x, _ in samples[100:]]) - targets[100:]
    assert (errors.abs() < 0.1 * targets.std(0)).all()
    found = trainer().test(model, CloudDataModule(test=samples[100:]), verbose=False)[0]
    assert found["test_mae"] == pytest.approx(errors.abs().mean().item(), abs=0.03)
    assert found["test_r2"] > 0.99


def test_the_writer_takes_a_plain_tensor_from_any_model(tmp_path):
    class Doubler(LightningModule):
        def forward(self, batch):
            return 2 * batch[0]

    rows = torch.rand(10, 3, 2)
    trainer(callbacks=PredictionWriter(tmp_path)).predict(
        Doubler(), DataLoader(TensorDataset(rows), batch_size=4)
    )
    assert torch.equal(read_predictions(tmp_path), 2 * rows)


def test_a_model_refuses_data_without_the_transform_that_it_was_trained_with():
    trainer(max_epochs=1).fit(model := LOTClassifier(3, size=9), digits(transform=nn.Tanh()))
    assert model.classes == ["0", "1", "2"]
    with pytest.raises(ValueError, match="trained with a transform"):
        score(model, digits())
