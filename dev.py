"""python3 dev.py tests | slow_tests | demo | matrix | libraries | cuda | benchmark | lint

Runs one of noxfile.py's sessions. Needs only Python 3 and pip: nox and uv go into .tools/.
`cuda` downloads nothing. It tests this checkout on the torch and Lightning that this Python already has, and its
arguments go to pytest.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tools" / f"python{sys.version_info.major}.{sys.version_info.minor}"
# uv 0.14 rejects the metadata of Lightning 1.5 and 1.6, as pip does.
TOOL_PINS = ["nox==2026.12.24", "uv==0.13.17"]
CUDA_NEEDS = ("pytest", "torch", "pytorch_lightning", "wrapt", "packaging")


def cuda_tests(arguments):
    missing = [name for name in CUDA_NEEDS if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(f"dev.py cuda installs nothing, and {sys.executable} lacks: {', '.join(missing)}.")
    if arguments[:1] == ["--"]:  # as the other tasks need it
        arguments = arguments[1:]
    # The checkout comes first, ahead of any installed release of the package.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    pytest = [sys.executable, "-m", "pytest", "tests/devices/test_cuda.py", *arguments]
    return subprocess.call(pytest, cwd=ROOT, env={**os.environ, "PYTHONPATH": path})


def nox_session(arguments):
    ready = TOOLS / "ready"
    if not ready.exists() or ready.read_text() != repr(TOOL_PINS):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(TOOLS)]
        subprocess.run([*pip, *TOOL_PINS], check=True)
        ready.write_text(repr(TOOL_PINS))
    path = os.pathsep.join([str(TOOLS / "bin"), os.environ.get("PATH", "")])
    nox = [sys.executable, "-m", "nox", "--session", *arguments]
    return subprocess.call(nox, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(TOOLS), "PATH": path})


def main():
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sys.exit(cuda_tests(sys.argv[2:]) if sys.argv[1] == "cuda" else nox_session(sys.argv[1:]))


if __name__ == "__main__":
    main()
