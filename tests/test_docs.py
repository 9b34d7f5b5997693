"""Every sample in the manual runs, and in each released one. The API's examples are doctests."""

import os
import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml
from torchvision.transforms.functional import to_pil_image

from tests.commands import accuracy, checkpoint
from tests.phantoms import phantom
from tests.released.make import numbered_folders
from tests.studies import save_study
from torch_lot.cli import main
from torch_lot.lightning import read_predictions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = sorted((ROOT / "tests" / "released").glob("*/manual/*.md"))
FORMAT2_MANUAL = ROOT / "tests" / "released" / "format2" / "manual"


def samples(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def with_samples(language, word=""):
    """The pages with such samples. A released page that is still today's is not run twice."""
    pages = {samples(page, language): page for page in [*RELEASED, *PAGES]}
    return parametrize_pages(page for text, page in pages.items() if text and word in text)


def parametrize_pages(pages):
    """Parametrize ``page``. The cases of format 2, which repeat the whole manual, are slow."""
    marks = {FORMAT2_MANUAL: pytest.mark.slow}
    cases = [pytest.param(page, marks=marks.get(page.parent, ())) for page in pages]
    return pytest.mark.parametrize("page", cases, ids=lambda page: str(page.relative_to(ROOT)))


def parametrize_page_versions(*names):
    """Parametrize ``page`` with the current version and the format 2 version of each page."""
    directories = ROOT / "docs", FORMAT2_MANUAL
    return parametrize_pages(directory / name for directory in directories for name in names)


@pytest.fixture
def checkout(tmp_path, monkeypatch, mnist_root):
    """A scratch folder with the configs and some data."""
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "data").symlink_to(mnist_root)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return tmp_path


@with_samples("python")
def test_python_samples_run_in_order(page, checkout):
    exec(compile(samples(page, "python"), page.name, "exec"), {"__name__": "sample"})


def assert_parsed(words, printed):
    """Each ``--group.name value`` stands in the printed config."""
    config = yaml.safe_load(printed)
    options = re.findall(r"--(\w+)\.(\w+) (\S+)", " ".join(words))
    assert options
    for group, name, value in options:
        assert config[group][name] in (value, yaml.safe_load(value))


def assert_done(words, printed):
    """The command did its job: it learned, scored well above chance, or wrote its rows."""
    if words[0] == "predict":
        assert read_predictions(words[words.index("--output.directory") + 1]).shape[1] == 140
    elif words[0] == "fit":
        assert float(re.search(r"accuracy, LOT: +([\d.]+)%", printed)[1]) > 60
        assert Path(re.search(r"Checkpoint: (.*)", printed)[1]).is_file()
    else:
        assert float(re.findall(r"(?:val|test)_accuracy[^\d\n]+([\d.]+)", printed)[-1]) > 0.6


@with_samples("sh", "torch-lot validate")
def test_commands_work_or_parse_if_they_need_more_than_this_machine(
    page, checkout, monkeypatch, capsys
):
    commands = re.findall(r"torch-lot (.*)", samples(page, "sh").replace("\\\n", ""))
    assert len(commands) > 5
    for command in commands:
        if "$CKPT" in command:
            command = command.replace("$CKPT", str(min(checkout.glob("lightning_logs/*/*/*.ckpt"))))
        words = shlex.split(command, comments=True)
        short = ["torch-lot", *words, "--trainer.max_epochs=10", "--baseline=false"]
        if re.search("gpu|ddp|ImageFolder|FashionMNIST", command):
            monkeypatch.setattr("sys.argv", [*short, "--print_config"])
            with pytest.raises(SystemExit, match="0"):
                main()
            assert_parsed(words, capsys.readouterr().out)
        else:
            monkeypatch.setattr("sys.argv", short)
            main()
            assert_done(words, capsys.readouterr().out)


@parametrize_page_versions("data.md", "tables.md", "pga.md")
def test_commands_work_on_ones_own_files(page, run):
    for root, flat in (("scans", False), ("new_scans", True)):
        numbered_folders(Path(root))
        for path in list(Path(root).glob("*/*")) if flat else ():
            path.rename(Path(root, path.name))
    save_study(Path("samples"), 10).iloc[:, :2].to_csv("labels.csv", index=False)
    save_study(Path("new_samples"), 4, seed=1)
    path = ""
    for command in re.findall(r"torch-lot (.*)", samples(page, "sh")):
        printed = run(*shlex.split(command.replace("$CKPT", path)))
        if command.startswith("fit"):
            assert accuracy(printed) > 80
            path = checkpoint(printed)
    rows = sorted(len(table.read_text().splitlines()) - 1 for table in Path().glob("[prm]*/*.csv"))
    assert rows == {"data.md": [330], "tables.md": [4], "pga.md": [10, 183]}[page.name]


@parametrize_page_versions("morphometry.md")
def test_the_commands_of_a_study_draw_their_pictures(page, run):
    for k in range(10):
        (place := Path("nuclei", ["small", "wide"][k % 2])).mkdir(parents=True, exist_ok=True)
        to_pil_image(phantom(24, 1 + k % 2 / 2 + k / 99)).save(place / f"{k}.png")
    fit, pga = re.findall(r"torch-lot (.*)", samples(page, "sh"))
    assert accuracy(run(*shlex.split(fit))) == 100
    run(*shlex.split(pga))
    assert Path("lightning_logs/version_0/discriminant.png").is_file()
    assert Path("pga/modes.png").is_file()


def anchors(page):
    """Those that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_api_page_is_current():
    assert (
        runpy.run_path(ROOT / "docs" / "make_api.py")["page"]()
        == (ROOT / "docs" / "api.md").read_text()
    )
