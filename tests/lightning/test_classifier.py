from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.training import blobs, digits, trainer
from torch_lot.lightning import (
    CloudDataModule,
    ImageDataModule,
    LOTClassifier,
    PredictionWriter,
    collate_clouds,
    read_predictions,
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": "hinge", "reference": "grid"},
        {"head": "lda", "blur": 0, "reference": "kmeans"},
        {"reference": "barycenter", "per_class": 2, "dropout": 0.1},
        {"reference": "barycenter", "learnable": True, "lr": 0.02},
    ],
)
def test_every_kind_trains_and_its_checkpoint_alone_restores_it(options, tmp_path):
    model, data, fitter = LOTClassifier(3, size=16, **options), digits(), trainer()
    fitter.fit(model, data)
    assert fitter.test(model, data, verbose=False)[0]["test_accuracy"] > 0.9
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    restored = LOTClassifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    images = next(iter(data.test_dataloader()))[0]
    assert torch.equal(restored(images), model(images))
    start = LOTClassifier(3, size=16, **options).embedding.reference_points
    fitted = options.get("reference") in ("kmeans", "barycenter")
    assert torch.equal(model.embedding.reference_points, start) != fitted


@pytest.mark.parametrize("kind", ["kmeans", "barycenter"])
def test_the_reference_is_the_one_that_the_data_gives_and_the_blur_follows(kind):
    spots = torch.tensor([[40.0], [90.0]]).repeat(4, 1) + torch.arange(8)[:, None] // 2
    model = LOTClassifier(2, kind, 8, dim=1)
    trainer(max_epochs=1).fit(model, CloudDataModule([(spots, k % 2) for k in range(6)]))
    found = model.embedding.reference_points.flatten().sort().values
    torch.testing.assert_close(found, spots.flatten().sort().values)
    assert model.embedding.blur == pytest.approx(0.6 / 25, rel=1e-3)


@pytest.mark.parametrize("name", ["reference_points", "blur_change"])
def test_a_learnable_layer_moves_from_where_it_started(name):
    model = LOTClassifier(
        3, size=9, lr=0.02, learnable=name != "blur_change", learn_blur=name == "blur_change"
    )
    before = getattr(model.embedding, name).clone()
    trainer(max_epochs=2).fit(model, digits())
    assert (getattr(model.embedding, name) - before).abs().max() > 0.01


def test_a_checkpoint_holds_the_settings_that_were_changed_on_the_layer(tmp_path):
    model, data, fitter, path = LOTClassifier(3, size=9), digits(), trainer(), tmp_path / "a.ckpt"
    model.embedding.blur, model.embedding.tol, model.embedding.on_empty = 0.5, 0.05, "zeros"
    fitter.fit(model, data)
    fitter.save_checkpoint(path)
    restored = LOTClassifier.load_from_checkpoint(path, weights_only=True)
    images = torch.cat([next(iter(data.test_dataloader()))[0], torch.zeros(1, 1, 8, 8)])
    assert torch.equal(restored(images), model(images))
    with pytest.raises(ValueError, match=r"started with blur=0.5, so blur=1 "):
        LOTClassifier.load_from_checkpoint(path, weights_only=True, blur=1.0)


def test_float64_clouds_far_from_zero_train():
    samples = [(x.double() + 1.7e9, label) for x, label in blobs(60)]
    model, fitter = LOTClassifier(2, size=8, dim=3, head="lda"), trainer()
    fitter.fit(model, CloudDataModule(samples[:40]))
    assert (
        fitter.test(model, CloudDataModule(test=samples[40:]), verbose=False)[0]["test_accuracy"]
        > 0.9
    )


@pytest.mark.parametrize(
    ("options", "passes"), [({}, 1), ({"redraw": True, "canvas": 12, "shift": 1}, 4)]
)
def test_fixed_images_are_embedded_once(options, passes):
    model, data, seen = LOTClassifier(3, size=16), digits(**options), []
    model.embedding.register_forward_hook(lambda layer, given, features: seen.append(len(features)))
    trainer(max_epochs=3).fit(model, data)
    assert sum(seen) == passes * len(data.splits["train"]) + len(data.splits["val"])


def test_the_reference_is_fitted_to_training_data_alone():
    near, far = ([(cloud + shift, label) for cloud, label in blobs(20)] for shift in (30, 100))
    model = LOTClassifier(2, "barycenter", 8, dim=3)
    trainer(max_epochs=1).fit(model, CloudDataModule(near, far, far))
    assert (model.embedding.reference_points - 30).abs().max() < 10


@pytest.mark.parametrize("form", ["fixed", "changing", "loader"])
def test_ragged_clouds_train(form):
    model, fitter = LOTClassifier(2, "kmeans", 8, dim=3, lr=0.03), trainer()
    if form == "loader":
        fitter.fit(model, DataLoader(blobs(60), 16, collate_fn=collate_clouds))
    else:
        fitter.fit(model, CloudDataModule(blobs(60), fixed=form == "fixed", batch_size=16))
    assert (
        fitter.test(model, CloudDataModule(test=blobs(30)), verbose=False)[0]["test_accuracy"] > 0.9
    )


def test_labels_beyond_the_head_are_refused():
    with pytest.raises(ValueError, match="num_classes=2"):
        trainer().fit(LOTClassifier(2, size=9), digits())


class Crash(Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 2:
            raise OSError("power cut")


@pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint")
def test_an_interrupted_run_resumes_to_the_same_model(tmp_path):
    def fit(*callbacks, **options):
        seed_everything(0, verbose=False)
        model = LOTClassifier(3, "barycenter", 9)
        data = ImageDataModule("digits", classes=[0, 1, 2], batch_size=999)
        trainer(max_epochs=4, callbacks=list(callbacks), enable_checkpointing=bool(callbacks)).fit(
            model, data, **options
        )
        return model.state_dict()

    with pytest.raises(OSError, match="power cut"):
        fit(ModelCheckpoint(tmp_path, "last"), Crash())
    resumed = fit(ckpt_path=tmp_path / "last.ckpt", weights_only=True)
    torch.testing.assert_close(resumed, fit(), atol=1e-3, rtol=1e-3)


def test_the_checkpoint_of_version_0_1_still_opens():
    """It holds two class barycenters of 6 points and an LDA head, for digits 0 and 1."""
    model = LOTClassifier.load_from_checkpoint(
        Path(__file__).with_name("v0.1.ckpt"), weights_only=True
    )
    assert (model.embedding.settings.blur, model.embedding.reference_points.shape) == (
        0.2,
        (2, 6, 2),
    )
    data = ImageDataModule("digits", classes=[0, 1])
    assert trainer().test(model, data, verbose=False)[0]["test_accuracy"] > 0.97


def test_predictions_are_read_back_whole_or_not_at_all(tmp_path):
    model, data = LOTClassifier(3, size=9), digits()

    def predict():
        trainer(callbacks=PredictionWriter(tmp_path, "embeddings", part_bytes=1)).predict(
            model, data
        )

    predict()
    expected = torch.cat([model.embedding(images) for images, _ in data.predict_dataloader()])
    assert torch.equal(read_predictions(tmp_path), expected)
    with pytest.raises(FileExistsError, match="earlier predictions"):
        predict()
    part = tmp_path / "rank0-part00001.pt"
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"part00001.pt is damaged"):
        read_predictions(tmp_path)
    part.unlink()
    with pytest.raises(ValueError, match=r"32 of \d+ samples are missing.*\[32, 33"):
        read_predictions(tmp_path)


@pytest.mark.filterwarnings("ignore:.*in eval mode")
def test_an_lda_head_is_fitted_afresh_and_an_unfitted_one_is_not_scored():
    model, samples = LOTClassifier(2, dim=3, size=8, head="lda"), blobs(40)
    with pytest.raises(ValueError, match="not fitted"):
        trainer().test(model, CloudDataModule(test=samples))
    for flip in (0, 1):
        trainer().fit(model, CloudDataModule([(x, label ^ flip) for x, label in samples]))
    (output,) = trainer().predict(model, CloudDataModule(predict=[x for x, _ in samples[:4]]))
    assert output["predictions"].tolist() == [1, 0, 1, 0]


def test_a_half_classifier_standardises_before_it_rounds():
    samples = [(0.01 * x + 48.85, label) for x, label in blobs(40)]
    model, clouds = LOTClassifier(2, size=8, dim=3, head="lda"), [x for x, _ in samples]
    trainer().fit(model, CloudDataModule(samples))
    assert model.bfloat16()(clouds).argmax(1).tolist() == [label for _, label in samples]
