"""Write the fixtures of format 2, with their inputs and outputs.

    python -m tests.released.make_format2 CHECKOUT OUTPUT_DIRECTORY

``CHECKOUT`` holds version 0.2.0, and ``torch_lot`` must be imported from it. The committed fixtures
are never regenerated.
"""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

import torch_lot as lot
from tests.released import format2_cases as cases
from tests.released.make import QUIET, manual
from torch_lot import cli
from torch_lot.lightning import LOTClassifier, LOTRegressor
from torch_lot.sklearn import LOTTransformer


class DefaultBlurEmbedding(torch.nn.Module):
    """Computes the default blur on each call, so its graph has the ``spacing`` operator."""

    def __init__(self):
        super().__init__()
        self.reference = torch.nn.Parameter(torch.randn(6, 2))

    def forward(self, clouds):
        return lot.functional.lot_embedding(clouds, self.reference)


def create_inputs():
    labels = torch.arange(12) % 3
    inverted_image = torch.full((1, 8, 8), 0.9)
    inverted_image[:, 2:6, 3:6] = torch.rand(4, 3) / 2
    return {
        "labels": (labels,),
        "clouds": (torch.randn(12, 20, 2) * (1 + labels[:, None, None] / 2),),
        "signals": (torch.randn(3, 20, 1),),
        "images": (torch.rand(2, 2, 6, 6),),
        "signed_images": (torch.randn(2, 2, 6, 6),),
        "inverted_image": (inverted_image,),
        "features": (torch.randn(12, 4) + labels[:, None],),
        "nodes": (torch.randn(21, 2), torch.arange(21) // 7),
    }


def write_pickle(path, value):
    path.write_bytes(pickle.dumps(value))


def fit_module(module, samples, labels):
    """Change the state of ``module`` from its initial values."""
    targets = labels + 0.5 if isinstance(module, LOTRegressor | lot.Ridge) else labels
    if isinstance(module, LightningModule):
        loader = DataLoader(TensorDataset(samples, targets), batch_size=6)
        Trainer(accelerator="cpu", max_epochs=3, **QUIET).fit(module, loader)
        module.trainer = None
        module.zero_grad()
    elif isinstance(module, lot.LDA | lot.NearestSubspace | lot.Ridge):
        module.fit(samples, targets)
    elif hasattr(module, "fit"):
        module.fit(samples)
    else:
        for parameter in module.parameters():
            parameter.data += 0.05 + 0.05 * torch.rand_like(parameter)


def write_modules(directory, inputs):
    outputs, module_types = {}, set()
    for name, (input_name, create_module) in cases.MODULE_CASES.items():
        module = create_module()
        fit_module(module, inputs[input_name][0], *inputs["labels"])
        torch.save(module.eval().state_dict(), directory / f"{name}.pt")
        write_pickle(directory / f"{name}.pickle", module)
        outputs[name] = cases.compute_module_outputs(module, inputs[input_name])
        module_types.add(type(module))
    for value in (getattr(lot, name) for name in lot.__all__):
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            assert value in module_types, f"MODULE_CASES has no {value.__name__}."
    loaded = lot.LOTEmbedding(torch.randn(60, 1))
    loaded.load_state_dict(lot.LOTEmbedding(torch.randn(60, 1), blur=0.25).state_dict())
    write_pickle(directory / "embedding_loaded_blur.pickle", loaded)
    return outputs


def create_transports(clouds):
    ragged = lot.Measures.from_list([clouds[0, :7].clone(), clouds[1].clone()])
    unbalanced = lot.UnbalancedEmbedding(cases.create_reference(), reach=0.7, blur=0.3)
    learnable = cases.create_embedding(blur=0.3, learnable=True, learn_blur=True)
    return {
        "entropic": lot.LOTEmbedding(cases.create_reference(2), blur=0.3).transport(clouds),
        "exact": cases.create_embedding(blur=0).transport(clouds),
        "ragged": cases.create_embedding(blur=0.3).transport(ragged),
        "ragged_exact": cases.create_embedding(blur=0).transport(ragged),
        "requires_grad": learnable.transport(clouds.clone().requires_grad_()),
        "unbalanced": unbalanced.transport(clouds),
    }


def create_measures(clouds, images, signed_images):
    axis = torch.linspace(-1, 1, 14)
    gaussian_images = torch.stack(
        [(-(axis[:, None] ** 2) - (axis / width) ** 2).exp()[None] for width in (0.6, 1.0)]
    )
    layers = {
        "inverse": (cases.create_embedding(), clouds / 4),
        "inverse_log_mass": (cases.create_embedding(channels=2, log_mass=True), images),
        "inverse_signed": (cases.create_embedding(channels=2, signed=True), signed_images),
        "inverse_template": (
            lot.LOTEmbedding(lot.references.template(gaussian_images)),
            gaussian_images,
        ),
    }
    return {name: layer.inverse(layer(samples)) for name, (layer, samples) in layers.items()} | {
        "masked": lot.Measures(clouds / 4, mask=torch.rand(clouds.shape[:2]) > 0.3),
        "ragged": lot.Measures.from_list([clouds[0, :7] / 4, clouds[1] / 4]),
        "multichannel": lot.Align("shear")(images),
    }


def write_objects(directory, objects, compute_outputs):
    """Pickle each value of ``objects``, and return its outputs under the same key."""
    for name, value in objects.items():
        write_pickle(directory / f"{name}.pickle", value)
    return {name: compute_outputs(value) for name, value in objects.items()}


def write_transformers(directory, images):
    outputs = {}
    for name, samples in cases.create_transformer_inputs(images).items():
        sample_column = "sample" if name == "long_table" else None
        transformer = LOTTransformer(size=6, blur=0.3, sample_column=sample_column).fit(samples)
        write_pickle(directory / f"{name}.pickle", transformer)
        outputs[name] = cases.compute_transformer_outputs(transformer, samples)
    return outputs


def write_checkpoint(directory, name):
    """Write a checkpoint, its config and its pickled model. Return its test predictions."""
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        cases.write_dataset(name)
        options = ["--model.size=8", "--model.blur=0.3", "--baseline=false"]
        cli.main(["fit", *cases.CHECKPOINT_CASES[name], *options])
        (path,) = Path().glob("lightning_logs/version_0/checkpoints/*")
        cli.main(["predict", f"--ckpt_path={path}", *cases.get_predict_options(name)])
        outputs = cases.read_prediction_outputs()
        # The state of ModelCheckpoint has absolute paths.
        checkpoint = torch.load(path, weights_only=True) | {"callbacks": {}}
        config = Path("lightning_logs/version_0/config.yaml").read_text()
    torch.save(checkpoint, directory / f"{name}.ckpt")
    (directory / f"{name}.yaml").write_text(config)
    model_type = LOTRegressor if name.endswith("regression") else LOTClassifier
    model = model_type.load_from_checkpoint(directory / f"{name}.ckpt", weights_only=True)
    write_pickle(directory / f"{name}.pickle", model)
    return outputs


def write_programs(directory, clouds):
    """Export with a batch size of 2, and return the outputs for all of ``clouds``."""
    outputs, pool = {}, lot.LOTPool(2, 4)
    pool.embedding.tol = 1e-5  # at 1e-3 the reference's gradient has an error of up to 9%
    for name, module, operator in (
        ("embedding", cases.create_embedding(blur=0.3), "exported"),
        ("embedding_exact", cases.create_embedding(blur=0), "exported"),
        ("embedding_decomposed", cases.create_embedding(blur=0.3, learnable=True), "solve"),
        ("pool", pool, "exported"),
        ("default_blur", DefaultBlurEmbedding(), "spacing"),
    ):
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(module, (clouds[:2].clone(),), dynamic_shapes=shapes)
        program = program.run_decompositions() if name.endswith("decomposed") else program
        assert f"torch_lot.{operator}" in str(program.graph), f"{name} does not call {operator}."
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has absolute paths
        torch.export.save(program, directory / f"{name}.pt2")
        outputs[name] = cases.compute_output_and_gradients(module, clouds)
    return outputs


def record_pull_back(transport):
    """The arguments and the results of ``pull_back`` for the problem that ``transport`` solved."""
    arguments = [
        value.detach() if torch.is_tensor(value) else value for value in transport._call.flat()
    ]
    values, _, _, *memo = torch.ops.torch_lot.solve(*arguments, True)
    is_entropic = transport._call.method_name != "exact"
    arguments += [*memo, torch.randn_like(values), [True, *[is_entropic] * 3, False]]
    return {"arguments": arguments, "gradients": torch.ops.torch_lot.pull_back(*arguments)}


def write_fixtures(checkout, output_directory):
    assert Path(lot.__file__).is_relative_to(checkout), f"{lot.__file__} is not in {checkout}."
    assert lot.__version__ == "0.2.0", f"Expected version 0.2.0, not {lot.__version__}."

    def create_directory(name):
        (output_directory / name).mkdir(parents=True)
        return output_directory / name

    torch.manual_seed(0)
    inputs = create_inputs()
    (clouds,), (images,) = inputs["clouds"], inputs["images"]
    transports = create_transports(clouds[:3].clone())
    measures = create_measures(clouds[:3], images, *inputs["signed_images"])
    outputs = {
        "modules": write_modules(create_directory("modules"), inputs),
        "transports": write_objects(
            create_directory("transports"), transports, cases.compute_transport_outputs
        ),
        "measures": write_objects(
            create_directory("measures"), measures, cases.compute_measure_outputs
        ),
        "transformers": write_transformers(create_directory("transformers"), images),
        "programs": write_programs(create_directory("programs"), clouds),
        "pull_back": {
            name: record_pull_back(transports[name])
            for name in ("entropic", "exact", "ragged", "unbalanced")
        },
        "torch_version": str(torch.__version__),
    }
    directory = create_directory("checkpoints")
    outputs["checkpoints"] = {
        name: write_checkpoint(directory, name) for name in cases.CHECKPOINT_CASES
    }
    torch.save(inputs, output_directory / "inputs.pt")
    torch.save(outputs, output_directory / "outputs.pt")
    manual(checkout, output_directory)


if __name__ == "__main__":
    write_fixtures(*(Path(argument).resolve() for argument in sys.argv[1:]))
