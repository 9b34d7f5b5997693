"""Files that version 0.2.0 wrote load and reproduce their outputs. See ``make_format2.py``."""

import pickle
import re
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader, TensorDataset

from tests.commands import checkpoint
from tests.released import format2_cases as cases
from tests.released.make import QUIET
from torch_lot import LOTEmbedding, Measures, Transport, UnbalancedTransport
from torch_lot.lightning import LOTClassifier, LOTRegressor

FIXTURE_DIRECTORY = Path(__file__).with_name("format2")
CHECKPOINT_DIRECTORY = FIXTURE_DIRECTORY / "checkpoints"
INPUTS = torch.load(FIXTURE_DIRECTORY / "inputs.pt", weights_only=True)
OUTPUTS = torch.load(FIXTURE_DIRECTORY / "outputs.pt", weights_only=True)
(CLOUDS,) = INPUTS["clouds"]

CALL_SCHEMA = (
    "Tensor points, Tensor weights, Tensor reference_points, Tensor reference_weights, "
    "Tensor blur, Tensor? offsets, Tensor? reference_offsets, bool paired, str method, "
    "float parameter, ScalarType dtype, str backend, int channels, float tol, int max_iter, "
    "str on_empty"
)
RETURN_SCHEMA = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
OPERATOR_SCHEMAS = {
    "solve": f"({CALL_SCHEMA}, bool keep) -> {RETURN_SCHEMA}",
    "exported": f"({CALL_SCHEMA}, bool keep) -> {RETURN_SCHEMA}",
    "pull_back": (
        f"({CALL_SCHEMA}, Tensor target_memo, Tensor reference_memo, Tensor slope, bool[] wanted)"
        f" -> {RETURN_SCHEMA}"
    ),
    "spacing": "(Tensor points, Tensor weights) -> (Tensor, Tensor, Tensor)",
}

# The solves have tol=1e-3, and another processor or kernel may stop at another iteration.
assert_within_solver_tolerance = partial(torch.testing.assert_close, atol=5e-3, rtol=5e-3)


def load_pickle(directory_name, name):
    return pickle.loads((FIXTURE_DIRECTORY / directory_name / f"{name}.pickle").read_bytes())


def assert_module_outputs(module, name):
    input_name, _ = cases.MODULE_CASES[name]
    outputs = cases.compute_module_outputs(module, INPUTS[input_name])
    # One rounding step of bfloat16 is up to 2**-7, and standardization amplifies it.
    tolerances = {"atol": 0.05, "rtol": 0.02} if name.endswith("bfloat16") else {}
    assert_within_solver_tolerance(outputs, OUTPUTS["modules"][name], **tolerances)


@pytest.mark.parametrize("name", OUTPUTS["modules"])
def test_state_dict_reproduces_outputs(name):
    module = cases.MODULE_CASES[name][1]()
    state = torch.load(FIXTURE_DIRECTORY / "modules" / f"{name}.pt", weights_only=True)
    module.load_state_dict(state)
    assert_module_outputs(module.eval(), name)


@pytest.mark.parametrize("name", OUTPUTS["modules"])
def test_pickled_module_reproduces_outputs_and_serializes_again(name):
    module, new_module = load_pickle("modules", name), cases.MODULE_CASES[name][1]()
    assert type(module) is type(new_module)
    assert dict(module.named_parameters()).keys() == dict(new_module.named_parameters()).keys()
    new_module.load_state_dict(module.state_dict())
    for restored in (module, new_module.eval(), pickle.loads(pickle.dumps(module))):
        assert_module_outputs(restored, name)
    assert repr(module.double())


@pytest.mark.parametrize(
    ("name", "expected_blur"), [("embedding_default_blur", None), ("embedding_loaded_blur", 0.25)]
)
def test_set_reference_on_pickled_embedding_updates_only_default_blur(name, expected_blur):
    layer, reference = load_pickle("modules", name), torch.linspace(0, 1, 60)[:, None]
    layer.set_reference(reference)
    assert layer.blur == pytest.approx(LOTEmbedding(reference, blur=expected_blur).blur)


@pytest.mark.parametrize(
    ("name", "fits_reference"),
    [
        ("tangent_pca", True),
        ("tangent_pca_unbalanced", False),
        ("neighbors", True),
        ("neighbors_reference", False),
    ],
)
def test_refitting_pickled_module_replaces_only_fitted_reference(name, fits_reference):
    module = load_pickle("modules", name)
    original_points = module.reference_points.clone()
    module.fit(CLOUDS + 1)
    assert torch.equal(module.reference_points, original_points) != fits_reference


@pytest.mark.parametrize("name", ["classifier", "regressor_encoder", "pixel_classifier"])
def test_pickled_lightning_model_trains(name):
    model, (labels,) = load_pickle("modules", name), INPUTS["labels"]
    targets = labels + 0.5 if isinstance(model, LOTRegressor) else labels
    loader = DataLoader(TensorDataset(*INPUTS[cases.MODULE_CASES[name][0]], targets), batch_size=6)
    original_weight = model.head.weight.detach().clone()
    Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(model.train(), loader)
    assert model.head.weight.isfinite().all()
    assert not torch.equal(model.head.weight, original_weight)


@pytest.mark.parametrize("name", OUTPUTS["transports"])
def test_pickled_transport_reproduces_plan_and_cost(name):
    transport = load_pickle("transports", name)
    assert type(transport) is (UnbalancedTransport if name == "unbalanced" else Transport)
    for restored in (transport, pickle.loads(pickle.dumps(transport))):
        outputs = cases.compute_transport_outputs(restored)
        # The entries of a plan are about 1 / (20 * 6), so atol is smaller.
        assert_within_solver_tolerance(outputs, OUTPUTS["transports"][name], atol=2e-4)


@pytest.mark.parametrize("name", OUTPUTS["measures"])
def test_pickled_measures_reproduce_tensors_and_images(name):
    measures = load_pickle("measures", name)
    assert type(measures) is Measures
    for restored in (measures, pickle.loads(pickle.dumps(measures))):
        outputs = cases.compute_measure_outputs(restored)
        torch.testing.assert_close(outputs, OUTPUTS["measures"][name], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", OUTPUTS["transformers"])
def test_pickled_transformer_transforms_inverts_and_refits(name):
    transformer, expected = load_pickle("transformers", name), OUTPUTS["transformers"][name]
    samples = cases.create_transformer_inputs(*INPUTS["images"])[name]
    outputs = cases.compute_transformer_outputs(transformer, samples)
    assert_within_solver_tolerance(outputs, expected)
    assert transformer.fit_transform(samples).shape == expected["features"].shape


def test_pickled_transformer_matches_columns_by_name():
    transformer, (tables, _) = load_pickle("transformers", "tables"), cases.create_tables()
    features = transformer.transform([table[["CD4", "FSC", "CD3"]] for table in tables[:8]])
    expected = OUTPUTS["transformers"]["tables"]["features"]
    assert_within_solver_tolerance(torch.from_numpy(features), expected)
    assert list(transformer.get_feature_names_out()[:4]) == ["FSC_0", "CD3_0", "CD4_0", "FSC_1"]


def assert_predictions(values, name):
    """A fitted head amplifies the solver's error, so atol is relative to the outputs' deviation."""
    expected = OUTPUTS["checkpoints"][name]["values"]
    assert_within_solver_tolerance(values, expected, atol=0.02 * expected.std().item())


@pytest.mark.parametrize("name", OUTPUTS["checkpoints"])
def test_checkpoint_reproduces_test_split_and_predictions(name, run):
    cases.write_dataset(name)
    path = CHECKPOINT_DIRECTORY / f"{name}.ckpt"
    run("predict", "--ckpt_path", path, *cases.get_predict_options(name))
    outputs, expected_table = cases.read_prediction_outputs(), OUTPUTS["checkpoints"][name]["table"]
    assert list(outputs["table"]) == list(expected_table)
    assert outputs["table"]["sample"] == expected_table["sample"]
    if name.endswith("classification"):
        assert outputs["table"]["prediction"] == expected_table["prediction"]
    assert_predictions(outputs["values"], name)


@pytest.mark.parametrize("name", ["table_classification", "table_regression"])
def test_checkpoint_and_pickled_model_reproduce_predictions_in_python(name):
    model_type = LOTRegressor if name.endswith("regression") else LOTClassifier
    path, (tables, labels) = CHECKPOINT_DIRECTORY / f"{name}.ckpt", cases.create_tables()
    tables_by_name = dict(zip(labels["file"], tables, strict=True))
    clouds = [
        torch.tensor(tables_by_name[Path(sample).stem].to_numpy())
        for sample in OUTPUTS["checkpoints"][name]["table"]["sample"]
    ]
    restored = model_type.load_from_checkpoint(path, weights_only=True)
    for model in (restored, load_pickle("checkpoints", name)):
        assert list(model.columns) == ["FSC", "CD3", "CD4"]
        assert model_type is LOTRegressor or list(model.classes) == ["old", "young"]
        assert_predictions(model.eval()(clouds).detach(), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUTS["checkpoints"])
@pytest.mark.parametrize(("option", "suffix"), [("--ckpt_path", "ckpt"), ("--config", "yaml")])
def test_fit_from_checkpoint_or_config_keeps_test_split(name, option, suffix, run):
    cases.write_dataset(name)
    path = CHECKPOINT_DIRECTORY / f"{name}.{suffix}"
    stdout = run("fit", option, path, "--baseline=false", "--trainer.max_epochs=2")
    run("predict", "--ckpt_path", checkpoint(stdout), *cases.get_predict_options(name))
    outputs, expected = cases.read_prediction_outputs(), OUTPUTS["checkpoints"][name]
    assert outputs["table"]["sample"] == expected["table"]["sample"]
    values = torch.stack([outputs["values"].flatten(), expected["values"].flatten()])
    assert torch.corrcoef(values)[0, 1] > 0.9


@pytest.mark.skipif(
    torch.__version__ < TorchVersion(OUTPUTS["torch_version"].partition("+")[0]),
    reason=f"torch {OUTPUTS['torch_version']} saved the programs; older versions may not load them",
)
@pytest.mark.parametrize("name", OUTPUTS["programs"])
def test_exported_program_reproduces_output_and_gradients(name):
    module = torch.export.load(FIXTURE_DIRECTORY / "programs" / f"{name}.pt2").module()
    expected = OUTPUTS["programs"][name]
    assert_within_solver_tolerance(cases.compute_output_and_gradients(module, CLOUDS), expected)
    assert_within_solver_tolerance(module(CLOUDS[:5]), expected["output"][:5])


@pytest.mark.parametrize("name", OPERATOR_SCHEMAS)
def test_operator_schema_is_unchanged(name):
    schema = getattr(torch.ops.torch_lot, name).default._schema
    assert str(schema) == f"torch_lot::{name}{OPERATOR_SCHEMAS[name]}"


@pytest.mark.parametrize("name", OUTPUTS["pull_back"])
def test_pull_back_reproduces_gradients(name):
    record = OUTPUTS["pull_back"][name]
    gradients = torch.ops.torch_lot.pull_back(*record["arguments"])
    assert_within_solver_tolerance(gradients, record["gradients"])


def test_fixtures_contain_no_absolute_paths():
    pattern = re.compile(rb"/(work|tmp|root|home|usr|Users)\b|site-packages")
    for path in filter(Path.is_file, FIXTURE_DIRECTORY.rglob("*")):
        assert not pattern.search(path.read_bytes()), path
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for member in archive.namelist():
                    assert not pattern.search(archive.read(member)), f"{path}: {member}"
