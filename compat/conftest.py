"""Records what the matrix saw, for docs/support.md."""

import json
import os
import sys
from pathlib import Path

import pytest
import pytorch_lightning
import torch


@pytest.fixture(scope="session")
def results():
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    seen = {"Lightning": pytorch_lightning.__version__, "torch": torch.__version__.partition("+")[0], "Python": python}
    yield seen
    if "MATRIX_RESULTS" in os.environ:
        path = Path(os.environ["MATRIX_RESULTS"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(seen))
