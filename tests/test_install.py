"""An installation leaves nothing behind that shadows the next one."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path
from subprocess import check_output

import pytest

from tests.oracles import run_python

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COMPILE_KERNEL = """
from torch_lot.solvers.jit.cache import compiled

@compiled
def increment(x):
    return x + 1

print(increment(1), increment.stats.cache_path)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "NUMBA_CACHE_DIR"])
def test_kernels_are_cached_in_the_users_directory_and_not_beside_the_source(tmp_path, variable):
    (source := tmp_path / "source" / "kernel.py").parent.mkdir()
    source.write_text(COMPILE_KERNEL)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    run_python(source, env=environment | {variable: str(tmp_path / "cache")})
    (index_file,) = tmp_path.rglob("*.nbi")
    assert index_file.is_relative_to(tmp_path / "cache")


@pytest.mark.skipif(sys.platform == "win32", reason="it assumes a POSIX environment's layout")
def test_an_editable_install_is_not_shadowed_by_the_cache_of_version_0_2(tmp_path):
    pytest.importorskip("setuptools", "70.1")  # older ones need the wheel package
    project, environment = tmp_path / "project", tmp_path / "environment"
    shutil.copytree(ROOT / "torch_lot", project / "torch_lot", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "torch_lot" / "solvers" / "__pycache__").mkdir(parents=True)
    python = environment / "bin" / "python"
    with_tools = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    options = "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "-e"
    check_output([python, "-m", "pip", "install", *options, project], env=with_tools)
    find_origin = "import importlib.util; print(importlib.util.find_spec('torch_lot').origin)"
    origin = check_output([python, "-I", "-c", find_origin], text=True).strip()
    assert Path(origin).resolve() == (project / "torch_lot" / "__init__.py").resolve()
