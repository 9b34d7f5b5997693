"""The cases of format 2, shared by ``make_format2.py`` and ``test_format2.py``.

The stored outputs depend on these arguments and data, so their values must not change.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torch_lot as lot
from tests.released.make import numbered_folders
from torch_lot.lightning import LOTClassifier, LOTRegressor, PixelClassifier, read_predictions
from torch_lot.transforms import Embed, RemoveBackground


def create_reference(count=1):
    """``count`` random references with uneven weights, which only loading a state reproduces."""
    return lot.Measures(torch.randn(count, 6, 2), torch.rand(count, 6) + 1)


def create_embedding(**options):
    return lot.LOTEmbedding(create_reference(), **options)


def create_aggregation():
    from torch_lot.pyg import LOTAggregation  # torch_geometric is optional and slow to import

    return LOTAggregation(2, 4)


# Case name: (key of the stored input, constructor of an unfitted module).
MODULE_CASES = {
    "embedding": ("clouds", create_embedding),
    "embedding_exact": ("images", lambda: create_embedding(blur=0, channels=2)),
    "embedding_learned_blur": ("clouds", lambda: create_embedding(blur=0.3, learn_blur=True)),
    "embedding_learnable": ("clouds", lambda: create_embedding(blur=0.3, learnable=True)),
    "embedding_references": ("clouds", lambda: lot.LOTEmbedding(create_reference(3))),
    "embedding_log_mass": ("images", lambda: create_embedding(channels=2, log_mass=True)),
    "embedding_signed": ("signed_images", lambda: create_embedding(channels=2, signed=True)),
    "embedding_float16": ("clouds", lambda: create_embedding(blur=0.3).half()),
    "embedding_default_blur": ("signals", lambda: lot.LOTEmbedding(torch.randn(60, 1))),
    "sequential_bfloat16": (
        "clouds",
        lambda: torch.nn.Sequential(create_embedding(blur=0.3), lot.Standardize(12)).bfloat16(),
    ),
    "unbalanced": ("clouds", lambda: lot.UnbalancedEmbedding(create_reference(), reach=0.7)),
    "unbalanced_keep_mass": (
        "images",
        lambda: lot.UnbalancedEmbedding(create_reference(), keep_mass=True, channels=2),
    ),
    "sliced": ("clouds", lambda: lot.SlicedEmbedding(2, 3, 4, learnable=True)),
    "sliced_signed": (
        "signed_images",
        lambda: lot.SlicedEmbedding(2, 3, 4, channels=2, signed=True),
    ),
    "pool": ("clouds", lambda: lot.LOTPool(2, 4)),
    "aggregation": ("nodes", create_aggregation),
    "align_shear": ("images", lambda: lot.Align("shear")),
    "align_rotation": ("clouds", lambda: lot.Align("rotation", reflections=True)),
    "edges": ("images", lambda: lot.Edges(0.5)),
    "pga": ("clouds", lambda: lot.PGA(2, 8, progress=False)),
    "tangent_pca": ("clouds", lambda: lot.TangentPCA(2, 8)),
    "tangent_pca_unbalanced": (
        "clouds",
        lambda: lot.TangentPCA(2, reference=create_reference(), reach=0.7, keep_mass=True),
    ),
    "neighbors": ("clouds", lot.WassersteinNeighbors),
    "neighbors_reference": ("clouds", lambda: lot.WassersteinNeighbors(create_reference())),
    "lda": ("features", lambda: lot.LDA(4, 3)),
    "nearest_subspace": ("features", lambda: lot.NearestSubspace(4, 3)),
    "ridge": ("features", lambda: lot.Ridge(4)),
    "standardize": ("features", lambda: lot.Standardize(4)),
    "remove_background": ("inverted_image", lambda: RemoveBackground(invert=True)),
    "embed": ("inverted_image", lambda: Embed(create_embedding())),
    "classifier": ("clouds", lambda: LOTClassifier(3, "barycenter", 6, scale_columns=True)),
    "classifier_sliced": (
        "clouds",
        lambda: LOTClassifier(3, "sliced", slices=3, quantiles=4, align="shift", head="subspace"),
    ),
    "regressor": ("clouds", lambda: LOTRegressor(size=6, blur=0.3)),
    "regressor_encoder": (
        "clouds",
        lambda: LOTRegressor(size=6, blur=0.3, learn_blur=True, encoder=torch.nn.Linear(2, 2)),
    ),
    "pixel_classifier": ("features", lambda: PixelClassifier(4, 3)),
}

# Case name: options of `torch-lot fit`. `write_dataset` writes the files that they name.
IMAGE_OPTIONS = ["--data.dataset=ImageFolder", "--data.root=images"]
TABLE_OPTIONS = ["--data.dataset=Tables", "--data.root=tables", "--data.labels=labels.csv"]
CHECKPOINT_CASES = {
    "image_classification": [*IMAGE_OPTIONS, "--model.head=lda"],
    "image_regression": [*IMAGE_OPTIONS, "--data.labels=labels.csv"],
    "table_classification": [*TABLE_OPTIONS, "--data.label_column=group"],
    "table_regression": [*TABLE_OPTIONS, "--data.label_column=age"],
}


def create_tables():
    """40 tables and their labels. ``RandomState`` is stable across NumPy versions."""
    random = np.random.RandomState(0)
    ages = (np.arange(40) % 2 * 40 + random.uniform(20, 30, 40)).round(2)
    tables = [
        pd.DataFrame(
            random.normal([1000, 0, 5], [100, age / 50, 1], (30 + index, 3)).round(3),
            columns=["FSC", "CD3", "CD4"],
        )
        for index, age in enumerate(ages)
    ]
    labels = {
        "file": [f"sample{index:02}" for index in range(40)],
        "group": np.where(ages > 45, "old", "young"),
        "age": ages,
    }
    return tables, pd.DataFrame(labels)


def write_dataset(case_name):
    """Write the data of ``CHECKPOINT_CASES[case_name]`` to the working directory."""
    if case_name.startswith("table"):
        tables, labels = create_tables()
        Path("tables").mkdir()
        for name, table in zip(labels["file"], tables, strict=True):
            table.to_csv(f"tables/{name}.csv", index=False)
        labels.to_csv("labels.csv", index=False)
        return
    numbered_folders(Path("images"))
    if case_name == "image_regression":
        paths = sorted(Path("images").glob("*/*"))
        targets = [int(path.parent.name) + 0.25 for path in paths]
        names = [path.rename(Path("images", path.name)).name for path in paths]
        for directory in {path.parent for path in paths}:
            directory.rmdir()
        pd.DataFrame({"file": names, "target": targets}).to_csv("labels.csv", index=False)


def get_predict_options(case_name):
    output_name = "predictions" if case_name.endswith("regression") else "scores"
    return ["--data.predict_split=test", f"--output.what={output_name}"]


def read_prediction_outputs():
    """The columns of ``predictions.csv`` and the tensor that ``torch-lot predict`` wrote."""
    table = pd.read_csv("predictions/predictions.csv", dtype=str)
    return {"table": table.to_dict("list"), "values": read_predictions("predictions")}


def create_transformer_inputs(images):
    """The argument ``X`` of each stored ``LOTTransformer``."""
    tables, labels = create_tables()
    named = [table.assign(sample=name) for table, name in zip(tables, labels["file"], strict=True)]
    return {"tables": tables[:8], "long_table": pd.concat(named[:8]), "images": images.numpy()}


def compute_transformer_outputs(transformer, samples):
    features = transformer.transform(samples)
    inverse = transformer.inverse_transform(features)
    return {
        "features": torch.tensor(np.asarray(features)),
        "inverse": torch.tensor(np.stack(inverse)),
    }


def get_measure_tensors(measures):
    names = "points", "weights", "mask", "mass"
    return {name: getattr(measures, name).detach().clone() for name in names}


@torch.no_grad()
def compute_module_outputs(module, arguments):
    """The output of ``module(*arguments)``, as a tensor or a collection of tensors."""
    output = module(*arguments)
    if isinstance(output, lot.Measures):
        return get_measure_tensors(output)
    return list(output) if isinstance(output, tuple) else output


def compute_measure_outputs(measures):
    """The tensors, the rendered images, and an alignment that depends on the channel count."""
    outputs = get_measure_tensors(measures) | {"images": measures.to_images((12, 12))}
    return outputs | {"aligned_points": lot.Align("shift")(measures).points}


def compute_transport_outputs(transport):
    names = ["maps", "plan", "cost", "converged"]
    names += ["growth"] if isinstance(transport, lot.UnbalancedTransport) else []
    return {name: getattr(transport, name).detach().clone() for name in names}


def compute_output_and_gradients(module, clouds):
    """The output, and the gradients of ``output.sin().sum()`` for ``clouds`` and the parameters."""
    clouds = clouds.clone().requires_grad_()
    output, variables = module(clouds), {"input": clouds, **dict(module.named_parameters())}
    gradients = torch.autograd.grad(output.sin().sum(), list(variables.values()))
    return {"output": output.detach(), **dict(zip(variables, gradients, strict=True))}
