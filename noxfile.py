"""The project's tasks. `python3 dev.py NAME` runs one, and `-- ARGS` goes to its command."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from compat.stacks import EDGES, STACKS  # noqa: E402

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
OLD_AND_NEW = ["1.6", "2.6"]
SIDE_BY_SIDE = ["--numprocesses=4", "--dist=worksteal"]  # more than two cores, since many tests wait for a late rank
LIBRARIES = ROOT / "libraries"
HAVE_THE_WHEEL = set()  # the environments that this run has installed it in
# Collecting garbage is a quarter of the time that importing torch takes. The ranks that tests fork collect as usual.
RARE_COLLECTIONS = "import gc, os; os.environ.get('RARE_COLLECTIONS') and gc.set_threshold(1_000_000)\n"
RESULTS = ROOT / "out" / "matrix"


@functools.lru_cache(maxsize=None)
def wheel():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", str(folder)], check=True)
    return str(next(folder.glob("*.whl")))


def interpreter(version):
    """pyenv's, if it has one. Otherwise uv finds or downloads it."""
    if shutil.which("pyenv"):
        found = subprocess.run(["pyenv", "prefix", version], capture_output=True, text=True)
        if found.returncode == 0:
            return str(Path(found.stdout.strip(), "bin", "python"))
    return version


def folder_of(name):
    return ROOT / ".nox" / f"stack-{EDGES.get(name, name)}"


def in_stack(session, name, *arguments, with_kept_apart=True):
    """Run Python in a stack's environment, with a fresh wheel of this checkout installed."""
    stack, folder = STACKS[EDGES.get(name, name)], folder_of(name)
    python, built_from = str(folder / "bin" / "python"), folder / "stack.txt"
    apart = {pin: folder / "kept-apart" / pin.partition("==")[0] for pin in stack.kept_apart.split()}
    run = functools.partial(session.run, external=True, env={"PYTHONPATH": None})
    install = ["uv", "pip", "install", "--quiet", "--python", python]
    if not built_from.exists() or built_from.read_text() != repr(stack):
        run("uv", "venv", "--quiet", "--clear", "--python", interpreter(stack.python), str(folder))
        pins = [*stack.pins.split(), *stack.examples.split(), *stack.kept_apart.split(), "pytest", "pytest-xdist"]
        if stack.installer == "pip":
            run(*install, "pip")
            run(python, "-m", "pip", "install", "--quiet", "--no-compile", *pins)
        else:
            run(*install, *pins)
        for pin, target in apart.items():  # its dependencies stay, as resolved with the stack's pins
            run("uv", "pip", "uninstall", "--quiet", "--python", python, target.name)
            run(*install, "--no-deps", "--target", str(target), pin)
        built_from.write_text(repr(stack))
    if folder not in HAVE_THE_WHEEL:
        (next(folder.glob("lib/*/site-packages")) / "rare_collections.pth").write_text(RARE_COLLECTIONS)
        run(*install, "--reinstall-package", "lightning-ddp-patches", wheel())
        HAVE_THE_WHEEL.add(folder)
    overlay = str(folder / f"lightning-{name}") if name in EDGES else None
    if overlay:
        run(*install, "--no-deps", "--target", overlay, f"pytorch-lightning=={name}")
    path = os.pathsep.join(filter(None, [overlay, *map(str, apart.values() if with_kept_apart else ())]))
    # Without this, every process that a test starts would compile torch again.
    environment = {"PYTHONPATH": path or None, "PYTHONDONTWRITEBYTECODE": None}
    session.run(python, *arguments, external=True, env=environment)


def pytest_in(session, name, *arguments):
    # With more ranks than cores, gloo's thread wakes, takes the core of the thread whose lock it needs, and spins.
    # Under this policy, which all children inherit, a thread that wakes waits for its turn.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(RARE_COLLECTIONS="1", GLIBC_TUNABLES="glibc.malloc.hugetlb=1")  # for fewer page faults
    # The script, not `-m pytest`, which would import the checkout in place of the wheel.
    pytest = str(folder_of(name) / "bin" / "pytest")
    in_stack(session, name, pytest, *arguments, *session.posargs, with_kept_apart=False)


def on_stacks(names):
    return nox.parametrize("stack", [nox.param(name, id=name) for name in names])


@nox.session(venv_backend="none")
@on_stacks(OLD_AND_NEW)
def tests(session, stack):
    in_stack(session, stack, "-c", "import pytorch_lightning")  # or each worker would compile torch at once
    pytest_in(session, stack, *SIDE_BY_SIDE, "-m", "not slow")


@nox.session(venv_backend="none")
@on_stacks(OLD_AND_NEW)
def slow_tests(session, stack):
    pytest_in(session, stack, *SIDE_BY_SIDE, "-m", "slow")


@nox.session(venv_backend="none")
def other_stacks(session):
    """Download the stacks that only the matrix needs. CI does so while the tests run."""
    for name in STACKS:
        if name not in OLD_AND_NEW:
            in_stack(session, name, "-c", "pass")


@nox.session(venv_backend="none")
@nox.parametrize("stack", [nox.param(name, id=name, tags=[EDGES.get(name, name)]) for name in [*STACKS, *EDGES]])
def matrix(session, stack):
    """`--tags STACK` runs one stack, and the releases that are laid over it."""
    os.environ["MATRIX_RESULTS"] = str(RESULTS / f"{stack}.json")
    pytest_in(session, stack, "compat", *(["-m", "edge"] if stack in EDGES else []))


@nox.session(venv_backend="none")
@on_stacks(OLD_AND_NEW)
def libraries(session, stack):
    """Other libraries' samplers, loaders and metrics. One environment has them all, and each Lightning lies over it."""
    folder, pins = ROOT / ".nox" / "libraries", LIBRARIES / "requirements.txt"
    python, overlay = str(folder / "bin" / "python"), str(folder / f"lightning-{stack}")
    run = functools.partial(session.run, external=True, env={"PYTHONPATH": None})
    install = ["uv", "pip", "install", "--quiet", "--python", python]
    if not Path(python).exists():
        run("uv", "venv", "--quiet", "--clear", "--python", interpreter("3.11"), str(folder))
    run(*install, "--requirement", str(pins))
    run(*install, "--no-deps", "--target", overlay, "--requirement", str(LIBRARIES / f"lightning-{stack}.txt"))
    run(*install, "--reinstall-package", "lightning-ddp-patches", wheel())
    environment = {"PYTHONPATH": overlay, "PYTHONDONTWRITEBYTECODE": None}
    session.run(str(folder / "bin" / "pytest"), "libraries", *session.posargs, external=True, env=environment)


@nox.session(venv_backend="none")
def support_table(session):
    """Write docs/support.md from the last matrix run. `-- --check` only compares."""
    session.run(sys.executable, "-m", "compat.support_table", str(RESULTS), *session.posargs, external=True)


@nox.session(venv_backend="none")
def python(session):
    """`-- STACK ARGS` runs Python in any stack, as in `-- 1.4 -m pytest tests`."""
    in_stack(session, *session.posargs)


@nox.session(venv_backend="none")
def demo(session):
    in_stack(session, "1.6", "examples/demo.py")


@nox.session(venv_backend="none")
@on_stacks(OLD_AND_NEW)
def benchmark(session, stack):
    in_stack(session, stack, "benchmarks/run.py", *session.posargs)


@nox.session(reuse_venv=True)
def lint(session):
    session.install("ruff==0.17.8", "mypy==2.5.0", "wrapt", "packaging")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", env={"PYTHONPATH": None})
