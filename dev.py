"""python3 dev.py tests | demo | matrix | cuda | benchmark | lint

Runs one of noxfile.py's sessions. Needs only Python 3 and pip: nox and uv go into .tools/.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tools" / f"python{sys.version_info.major}.{sys.version_info.minor}"


def main():
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    ready = TOOLS / "ready"
    if not ready.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(TOOLS)]
        subprocess.run([*pip, "nox", "uv"], check=True)
        ready.touch()
    path = os.pathsep.join([str(TOOLS / "bin"), os.environ.get("PATH", "")])
    nox = [sys.executable, "-m", "nox", "--session", *sys.argv[1:]]
    sys.exit(subprocess.call(nox, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(TOOLS), "PATH": path}))


if __name__ == "__main__":
    main()
