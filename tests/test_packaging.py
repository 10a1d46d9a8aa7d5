"""Installing from a git URL, outside the checkout, into an environment that has no Lightning."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from harness.ranks import run_command

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    source = folder / "source"
    shutil.copytree(ROOT / "lightning_ddp_patches", source / "lightning_ddp_patches")
    for name in ("pyproject.toml", "lightning_ddp_patches.pth", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    interpreter = folder / "env" / "bin" / "python"
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        [*git, "init"],
        [*git, "add", "."],
        [*git, "commit", "--message", "source"],
        [sys.executable, "-m", "venv", folder / "env"],
        [interpreter, "-m", "pip", "install", f"git+file://{source}"],
    ):
        done = run_command(*command, cwd=folder, PYTHONPATH="")
        assert done.returncode == 0, done.stderr
    return lambda *arguments: run_command(interpreter, *arguments, cwd=folder, PYTHONPATH="")


def test_it_brings_only_wrapt_and_packaging(python):
    installed = {each["name"] for each in json.loads(python("-m", "pip", "list", "--format=json").stdout)}
    assert installed - {"pip", "setuptools"} == {"lightning-ddp-patches", "wrapt", "packaging"}


def test_status_without_lightning(python):
    done = python("-m", "lightning_ddp_patches", "status")
    assert done.stdout.splitlines()[1:] == [
        "auto-apply: working",
        "torch is not installed",
        "Lightning is not installed",
    ]
    assert python("-c", "import lightning_ddp_patches; lightning_ddp_patches.undo()").returncode == 0


def test_a_missing_lightning_is_still_an_import_error(python):
    assert "No module named 'pytorch_lightning'" in python("-c", "import pytorch_lightning").stderr


@pytest.mark.skipif(sys.version_info < (3, 8), reason="needs importlib.metadata")
def test_the_entry_points_load(python):
    code = (
        "from importlib.metadata import distribution\n"
        "for point in distribution('lightning-ddp-patches').entry_points: print(point.group, point.load().__name__)"
    )
    assert set(python("-c", code).stdout.splitlines()) == {
        "pytorch_lightning.callbacks_factory callbacks_factory",
        "lightning.pytorch.callbacks_factory callbacks_factory",
        "lightning_ddp_patches on_import",
    }
