import json
import re
import shutil
import uuid
from pathlib import Path

import nibabel
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torchvision.transforms.functional import to_pil_image

from tests.backgrounds import BACKGROUNDS
from tests.commands import accuracy, checkpoint, predicted
from tests.phantoms import phantom
from torch_lot import PGA
from torch_lot.lightning import read_predictions


@pytest.fixture
def folder(mnist, tmp_path):
    def save(root, rows, name="digit {}".format, spoil=lambda x: x):
        for row in rows:
            (place := tmp_path / root / name(int(mnist[1][row]))).mkdir(parents=True, exist_ok=True)
            pixels = (255 * spoil(mnist[0][row : row + 1] / 255)[0]).round().byte()
            to_pil_image(pixels).save(place / f"{row}.png")

    return save


FOLDER = ["fit", "--data.dataset=ImageFolder", "--model.head=lda", "--baseline=false"]


def test_files_added_later_cannot_bring_training_images_into_the_test(run, folder):
    def names(*options):
        place = f"output-{uuid.uuid4()}"
        run("predict", "--ckpt_path", path, "--output.directory", place, *options)
        return set(json.loads(Path(place, "names.json").read_text())["samples"])

    folder("pictures", range(100, 200))
    path = checkpoint(run(*FOLDER, "--data.root=pictures"))
    before = names()
    folder("pictures", range(5))
    assert before < names()
    assert len(names() - before) == 5
    assert not names() & names("--data.predict_split=train")
    folder("elsewhere", range(30))
    assert "30 test" in run("test", "--ckpt_path", path, "--data.root=elsewhere")


def test_parts_of_a_folder_are_found_in_any_case_and_a_blank_file_is_named(run, folder):
    for name, rows in (
        ("Train", range(100)),
        ("valid", range(100, 130)),
        ("TEST", range(130, 170)),
    ):
        folder(f"pictures/{name}", rows)
    assert "100 train, 30 val, 40 test" in run(*FOLDER, "--data.root=pictures")
    to_pil_image(torch.zeros(1, 28, 28)).save("pictures/Train/digit 3/blank.png")
    with pytest.raises(SystemExit, match=r"--model.on_empty zeros.*digit 3/blank.png"):
        run(*FOLDER, "--data.root=pictures")
    Path("pictures/TEST/digit 3").rename("pictures/TEST/three")
    with pytest.raises(SystemExit, match=r"\['three'\] have no training images"):
        run(*FOLDER, "--data.root=pictures")


def flat(label):
    return ""


def share_right(table, labels, name):
    rows = table["sample"].str.removesuffix(".png").astype(int).tolist()
    return (table["prediction"] == [name(label) for label in labels[rows].tolist()]).mean()


@pytest.mark.parametrize("first", [1, 2])
def test_folders_named_by_numbers_keep_their_names(run, folder, mnist, first):
    def name(label):
        return str(label + first)

    folder("pictures", range(700), name)
    folder("new", range(700, 800), flat)
    path = checkpoint(run(*FOLDER, "--data.root=pictures"))
    table = predicted(run, path, "--data.root=new")
    scores = table.filter(like="score_").astype(float)
    assert list(table) == ["sample", "prediction", *sorted(f"score_{name(k)}" for k in range(10))]
    assert len(table) == 100
    assert share_right(table, mnist[1], name) > 0.8
    assert (scores.idxmax(axis=1) == "score_" + table["prediction"]).all()
    assert scores.sum(axis=1).tolist() == pytest.approx([1] * 100, abs=1e-5)
    assert "Classes ['3', '2']" in run(*FOLDER, "--data.root=pictures", "--data.classes=[3, 2]")


def test_a_class_with_a_leading_zero_is_asked_for_as_it_is_spelled(run, folder):
    folder("pictures", range(60), lambda label: ["007", "010", "8"][label % 3])
    for option in (["--data.classes", "[007, 010]"], ["--data.classes=[007,'010']"]):
        assert "Classes ['007', '010']" in run(*FOLDER, "--data.root=pictures", *option)


def test_a_model_of_mnist_reads_a_flat_folder_of_scans(run, folder, mnist, mnist_root):
    printed = run("fit", "--data.dataset=MNIST", f"--data.root={mnist_root}", *FOLDER[2:])
    folder("scans", range(4000, 5000), flat, BACKGROUNDS["scanned"])
    table = predicted(run, checkpoint(printed), "--data.root=scans")
    table["prediction"] = table["prediction"].str[0]
    assert 100 * share_right(table, mnist[1], str) > accuracy(printed) - 3


def test_ink_trains_as_well_as_clean_pictures_do_unless_that_is_turned_off(run, folder):
    folder("clean", range(600))
    folder("ink", range(600), spoil=BACKGROUNDS["ink"])
    clean, ink = (accuracy(run(*FOLDER, f"--data.root={root}")) for root in ("clean", "ink"))
    assert ink == clean > 80
    assert accuracy(run(*FOLDER, "--data.root=ink", "--data.remove_background=false")) < clean - 3


def test_copies_in_the_users_own_test_part_are_counted(run, folder):
    folder("pictures/train", range(100))
    folder("pictures/test", range(93, 120))
    printed = run(*FOLDER, "--data.root=pictures")
    for each in (printed, run("test", "--ckpt_path", checkpoint(printed))):
        assert "7 of the 27 test samples are copies" in each


def test_names_stay_text_in_a_spreadsheet(run, folder):
    folder("pictures", range(60), lambda label: ["=1+1", "007"][label % 2])
    folder("new", [61], flat)
    shutil.move("new/61.png", "new/@é.png")
    run(
        "predict",
        "--ckpt_path",
        checkpoint(run(*FOLDER, "--data.root=pictures")),
        "--data.root=new",
    )
    header, row = Path("predictions/predictions.csv").read_text("utf-8").splitlines()
    assert header == "\ufeffsample,prediction,score_007,score_=1+1"
    assert row.split(",")[:2] == ["'@é.png", ["'007", "'=1+1"][read_predictions("predictions")]]


def test_pictures_with_a_table_of_numbers_are_regressed(run, folder, mnist):
    folder("pictures", range(200), flat)
    heights = mnist[0][:200, 0].sum(2).double()
    centres = heights @ torch.linspace(0, 1, 28).double().square() / heights.sum(1)
    pd.DataFrame({"file": range(200), "moment": centres}).to_csv("labels.csv", index=False)
    printed = run(
        *FOLDER[:2], "--data.root=pictures", "--data.labels=labels.csv", "--model.size=20"
    )
    assert float(re.search(r"R2, LOT: +([\d.]+)", printed)[1]) > 0.95


def test_pga_writes_the_scores_of_the_model_that_it_stores(run, folder, mnist):
    folder("pictures", range(12), flat, BACKGROUNDS["ink"])
    command = [
        "pga",
        FOLDER[1],
        "--data.root=pictures",
        "--model.size=12",
        "--model.n_components=2",
    ]
    run(*command)
    table, model = pd.read_csv("pga/scores.csv"), PGA(2, 12)
    model.load_state_dict(torch.load("pga/model.pt", weights_only=True))
    images = mnist[0][table["sample"].str.removesuffix(".png").astype(int).tolist()]
    scores = torch.tensor(table[["component_1", "component_2"]].to_numpy()).float()
    torch.testing.assert_close(scores, model(images), atol=0.01, rtol=0)
    assert scores[:, 0].std() > 0.05
    assert Path("pga/modes.png").stat().st_size > 5000
    with pytest.raises(SystemExit, match="earlier results"):
        run(*command)


def test_a_root_is_not_ignored_for_the_digits(run, folder):
    folder("pictures", range(9))
    for command in ("fit", "pga"):
        with pytest.raises(SystemExit, match=r"--data.dataset ImageFolder"):
            run(command, "--data.root=pictures")


def test_parts_are_found_under_their_usual_names_and_a_class_may_be_a_train(run, folder):
    folder("parts/seg_train", range(100))
    folder("parts/Testing", range(100, 130))
    folder("vehicles", range(60), lambda label: ["train", "bus"][label % 2])
    assert "30 test" in run(*FOLDER, "--data.root=parts")
    assert "Classes ['bus', 'train']" in run(*FOLDER, "--data.root=vehicles")


def test_pictures_are_read_as_they_were_for_training(run, folder):
    folder("pictures", range(60), spoil=BACKGROUNDS["ink"])
    path = checkpoint(run(*FOLDER, "--data.root=pictures"))
    for option in ("remove_background=false", "invert=false", "channels=3"):
        with pytest.raises(SystemExit, match="trained with --data"):
            run("test", "--ckpt_path", path, f"--data.{option}")
    one = next(Path("pictures").glob("*/*"))
    assert predicted(run, path, "--data.root", one)["sample"].tolist() == [one.name]
    assert len(predicted(run, path, "--data.root=pictures")) == 60
    nibabel.save(nibabel.Nifti1Image(torch.eye(28).numpy(), torch.eye(4).numpy()), "a.nii")
    with pytest.raises(SystemExit, match=r"trained on 2-D pixels, but .* millimetres"):
        run("predict", "--ckpt_path", path, "--data.root=a.nii")


def test_a_study_at_full_resolution_is_drawn_as_ink(run, monkeypatch):
    for k in range(12):
        (place := Path("scans", ["small", "wide"][k % 2])).mkdir(parents=True, exist_ok=True)
        to_pil_image(1 - phantom(32, 1 + k % 2 / 2 + k / 99)).save(place / f"{k}.png")
    drawn = []
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *_, **__: drawn.append(self.axes[0].images[0])
    )
    data = [FOLDER[1], "--data.root=scans", "--model.reference=template"]
    printed = run("fit", *data, "--baseline=false")
    table = predicted(run, checkpoint(printed), "--data.root=scans")
    assert (table["prediction"] == table["sample"].str.split("/").str[0]).all()
    run("pga", *data, "--model.method=tangent_pca", "--cmap=magma")
    scores = pd.read_csv("pga/scores.csv")
    assert abs(scores["component_1"].corr(scores["label"] == "wide")) > 0.9
    assert [(each.get_size(), each.get_cmap().name) for each in drawn] == [
        ((32, 32), "gray_r"),
        ((32, 32), "magma"),
    ]
