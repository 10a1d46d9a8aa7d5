"""The pinned stacks: each Lightning release with a torch and a Python of its time."""

from typing import NamedTuple


class Stack(NamedTuple):
    python: str
    pins: str
    examples: str = ""  # what examples/ needs. Without it the examples do not run on this stack
    # More of that, each in a folder of its own, off the tests' path. torchmetrics imports transformers and scipy
    # wherever it finds them, which slows the start of each process of a test.
    kept_apart: str = ""
    # pip reads the machine's own configuration, which may offer a CPU build of torch. uv is faster,
    # and accepts the metadata of Lightning 1.5 and 1.6, which current pip rejects.
    installer: str = "uv"


_OLD = "six protobuf<3.21 setuptools==59.5.0"

STACKS = {
    "1.0": Stack("3.7", f"pytorch-lightning==1.0.8 torch==1.7.0 numpy<1.20 fairscale==0.3.7 {_OLD}"),
    "1.1": Stack("3.8", f"pytorch-lightning==1.1.8 torch==1.7.1 numpy<1.20 {_OLD}"),
    "1.2": Stack("3.8", f"pytorch-lightning==1.2.10 torch==1.8.1 torchmetrics==0.2.0 numpy<1.20 {_OLD}"),
    "1.3": Stack("3.8", f"pytorch-lightning==1.3.8 torch==1.8.1 torchmetrics==0.3.2 numpy<1.20 {_OLD}"),
    "1.4": Stack("3.8", f"pytorch-lightning==1.4.9 torch==1.9.1 torchmetrics==0.5.1 numpy<1.22 {_OLD}"),
    "1.5": Stack("3.8", f"pytorch-lightning==1.5.10 torch==1.10.2 torchmetrics==0.7.3 numpy<1.24 {_OLD}"),
    "1.6.0": Stack("3.8", f"pytorch-lightning==1.6.0 torch==1.10.2 torchmetrics==0.7.3 numpy<1.24 {_OLD}"),
    "1.6": Stack(
        "3.8",
        f"pytorch-lightning==1.6.4 torch==1.11.0 torchmetrics==0.9.3 numpy<1.24 fairscale==0.4.6 {_OLD}",
        examples="scikit-learn==1.3.2 pillow",
        kept_apart="transformers==4.20.1",
    ),
    "1.7": Stack("3.8", f"pytorch-lightning==1.7.7 torch==1.12.1 torchmetrics==0.9.3 numpy<1.24 {_OLD}"),
    "1.8": Stack("3.8", f"pytorch-lightning==1.8.6 torch==1.12.1 torchmetrics==0.11.4 numpy<1.24 {_OLD}"),
    "1.9": Stack("3.8", f"pytorch-lightning==1.9.5 torch==1.13.1 torchmetrics==0.11.4 numpy<1.24 {_OLD}"),
    "2.0": Stack("3.10", "pytorch-lightning==2.0.7 torch==2.0.1 torchmetrics==1.0.3 numpy<2 setuptools<70"),
    "2.3": Stack("3.12", "pytorch-lightning==2.3.3 lightning==2.3.3 torch==2.3.1 numpy<2 setuptools<70"),
    "2.6": Stack(
        "3.11",
        "pytorch-lightning==2.6.6 lightning==2.6.6 torch==2.13.0 numpy",
        examples="scikit-learn pillow",
        kept_apart="transformers==4.57.6 scipy==1.17.1",
        installer="pip",
    ),
}


# Releases that are laid over a stack, and run only the tests marked `edge`: the first of each minor, and
# those around a change in 1.0's loop. Each has the stack that it borrows.
EDGES = {
    **dict.fromkeys(["1.0.0", "1.0.5", "1.0.6"], "1.0"),
    **{f"{minor}.0": minor for minor in ("1.1", "1.2", "1.3", "1.4", "1.5")},
    **dict.fromkeys(["2.1.0", "2.2.0"], "2.0"),
    **dict.fromkeys(["2.4.0", "2.5.0"], "2.3"),
}


def longest_first():
    """Return the stacks in the order in which CI starts them, so that a long one is not left to run alone."""
    return sorted(STACKS, key=lambda name: (bool(STACKS[name].examples), [*EDGES.values()].count(name), name))[::-1]


if __name__ == "__main__":
    print(*longest_first(), sep="\n")
