"""Store what a release writes, with its outputs: ``python make.py CHECKOUT FOLDER``.

Run it once for each format version, with that version installed. The files are never made again.
"""

import contextlib
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer
from sklearn.datasets import load_digits

from torch_lot import LDA, PGA, LOTEmbedding, Measures, Standardize, TangentPCA, cli, references
from torch_lot.lightning import (
    CloudDataModule,
    ImageDataModule,
    LOTClassifier,
    PredictionWriter,
    read_predictions,
)
from torch_lot.sklearn import LOTTransformer

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


def modules(clouds, images, features, labels):
    """Each module, with an input. The line's points are close, so its default blur matters."""
    line, pair = references.gaussian(60, 1), Measures(torch.randn(2, 5, 2), torch.rand(2, 5) + 1)
    return {
        "layer": (LOTEmbedding(line), clouds[..., :1].clone()),
        "blurred": (LOTEmbedding(pair, blur=0.3, learnable=True, log_mass=True), clouds),
        "exact": (LOTEmbedding(references.gaussian(9), blur=0, channels=2), images),
        "pga": (PGA(2, 8).fit(clouds), clouds),
        "tangent_pca": (TangentPCA(2, 8).fit(clouds), clouds),
        "lda": (LDA(4, 3).fit(features, labels), features),
        "standardize": (Standardize(4).fit(features), features),
    }


def objects(folder, clouds, images):
    """Pickles of all that is not a module."""
    batches = {
        "masked": Measures(clouds, mask=torch.rand(12, 20) > 0.3),
        "ragged": Measures.from_list([clouds[0, :7].clone(), clouds[1].clone()]),
        "images": Measures.from_images(images),
    }
    views = "points", "weights", "mask", "mass"
    outputs = {
        name: {view: getattr(batch, view).clone() for view in views}
        for name, batch in batches.items()
    }
    transports = {
        blur: LOTEmbedding(references.gaussian(6), blur=blur).transport(batches["ragged"])
        for blur in (0, 0.2)
    }
    outputs |= {blur: {"plan": each.plan, "cost": each.cost} for blur, each in transports.items()}
    lines = list(clouds[..., :1].numpy())
    transformer = LOTTransformer("barycenter", 20).fit(lines)
    outputs["transformer"] = torch.from_numpy(transformer.transform(lines))
    outputs["lines"] = torch.from_numpy(np.stack(lines))
    for name, value in (
        ("measures", batches),
        ("transports", transports),
        ("transformer", transformer),
    ):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    return outputs


def runs(folder, clouds, labels):
    """Checkpoints, a pickled classifier and a folder of predictions."""
    samples = [(cloud[:, :1].clone(), label) for cloud, label in zip(clouds, labels, strict=True)]
    model, data = LOTClassifier(3, "barycenter", 20, dim=1), CloudDataModule(samples, test=samples)
    writer = PredictionWriter(folder / "predictions", "scores")
    trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=writer, **QUIET)
    trainer.fit(model, data)
    trainer.save_checkpoint(folder / "clouds.ckpt")
    trainer.predict(model, data)
    scores = model([points for points, _ in samples]).detach()
    model.trainer = None
    (folder / "classifier.pickle").write_bytes(pickle.dumps(model))

    model, data = LOTClassifier(2, size=9, blur=0.2), ImageDataModule("digits", classes=["0", "1"])
    trainer = Trainer(accelerator="cpu", max_epochs=3, **QUIET)
    trainer.fit(model, data)
    trainer.save_checkpoint(folder / "digits.ckpt")
    return {"scores": scores, "digits": trainer.test(model, data, verbose=False)[0]}


def numbered_folders(root):
    """Inked digits in the folders 0 to 10, as files that no encoder's version can change."""
    digits = load_digits()
    for row, (image, label) in enumerate(zip(digits.images[:330], digits.target, strict=False)):
        image, label = (image.T, 10) if label == 1 and row % 2 else (image, label)
        (folder := root / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = (250 - 15 * image).astype(np.uint8).tobytes()
        (folder / f"{row}.pgm").write_bytes(b"P5 8 8 255 " + pixels)


def command(folder):
    """A checkpoint and a config of the command line, and its predictions for the test split."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        numbered_folders(Path("numbers"))
        data = ["--data.dataset=ImageFolder", "--data.root=numbers", "--data.invert=true"]
        cli.main(["fit", *data, "--model.size=12", "--model.head=lda", "--baseline=false"])
        (path,) = Path().glob("lightning_logs/version_0/checkpoints/*")
        cli.main(["predict", f"--ckpt_path={path}", "--output.what=scores"])
        rows = json.loads(Path("predictions/names.json").read_text())["samples"]
        scores = {"samples": rows, "scores": read_predictions("predictions")}
        saved = torch.load(path, weights_only=True) | {"callbacks": {}}  # they hold this folder
        config = Path("lightning_logs/version_0/config.yaml").read_text()
    torch.save(saved, folder / "folder.ckpt")
    torch.save(scores, folder / "folder_scores.pt")
    (folder / "folder.yaml").write_text(config)


def manual(checkout, folder):
    """The samples of each page."""
    (folder / "manual").mkdir()
    for page in [checkout / "README.md", *(checkout / "docs").glob("*.md")]:
        if samples := re.findall(r"```(?:python|sh)\n.*?```\n", page.read_text(), re.DOTALL):
            (folder / "manual" / page.name).write_text("\n".join(samples))


def main(checkout, folder):
    torch.manual_seed(0)
    labels = torch.arange(12) % 3
    clouds = torch.randn(12, 20, 2) * (1 + labels[:, None, None])
    images, features = torch.rand(2, 2, 5, 6), torch.randn(12, 4) + labels[:, None]
    outputs = objects(folder, clouds, images) | runs(folder, clouds, labels)
    for name, (module, x) in modules(clouds, images, features, labels).items():
        torch.save(module.state_dict(), folder / f"{name}.pt")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(module))
        outputs[name] = x, module(x).detach()
    torch.save(outputs, folder / "outputs.pt")
    command(folder)
    manual(checkout, folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
