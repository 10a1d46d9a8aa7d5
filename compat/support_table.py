"""usage: python -m compat.support_table RESULTS [--check]. Writes the table in docs/support.md."""

import json
import re
import sys
from pathlib import Path

from .stacks import STACKS

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
VERSIONS = ["Lightning", "torch", "Python"]
REPAIRS = [
    "manual_backward",
    "automatic_backward",
    "rebuild_buckets",
    "skipped_batch",
    "model_to_device",
    "spawn_memory",
    "patch_ddp",
]


def table(folder):
    rows = [[*VERSIONS, *(f"`{name}`" for name in REPAIRS)], ["---"] * len(VERSIONS + REPAIRS)]
    for stack in STACKS:
        path = folder / f"{stack}.json"
        if not path.exists():
            sys.exit(f"There is no result for stack {stack}. Run `python3 dev.py matrix` first.")
        seen = json.loads(path.read_text())
        rows.append([seen.get(column, "FAILED") for column in VERSIONS + REPAIRS])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    old = PAGE.read_text()
    new = re.sub(r"^\| Lightning \|.*\n(\|.*\n)*", table(Path(sys.argv[1])), old, count=1, flags=re.MULTILINE)
    if "--check" in sys.argv and new != old:
        sys.exit("docs/support.md differs from the matrix. Run `python3 dev.py support_table`.")
    PAGE.write_text(new)
