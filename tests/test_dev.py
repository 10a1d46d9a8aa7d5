"""`dev.py cuda`, which has to work on a machine without a network."""

import sys
from pathlib import Path

from harness.ranks import run_python

DEV = Path(__file__).parents[1] / "dev.py"


def test_cuda_names_what_is_missing(tmp_path):
    (tmp_path / "torch.py").touch()
    result = run_python("-S", DEV, "cuda", cwd=tmp_path, PYTHONPATH=str(tmp_path))  # -S hides all that is installed
    assert result.returncode == 1
    assert f"{sys.executable} lacks: pytest, pytorch_lightning, wrapt, packaging." in result.stderr


def test_cuda_hands_its_arguments_to_pytest_in_the_checkout(tmp_path):
    report = "import sys, lightning_ddp_patches as package; print(sys.argv[1:], package.__file__); sys.exit(7)"
    (tmp_path / "pytest.py").write_text(report)
    result = run_python(DEV, "cuda", "--", "-k", "nccl", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert result.returncode == 7
    package = DEV.resolve().parent / "lightning_ddp_patches" / "__init__.py"
    assert result.stdout.strip() == f"['tests/devices/test_cuda.py', '-k', 'nccl'] {package}"
