"""usage: python -m compat.support_table RESULTS [--check]. Writes the table in docs/support.md."""

import json
import re
import sys
from pathlib import Path

from .stacks import EDGES, STACKS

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
ON_EDGES = ["skipped_batch", "default Trainer"]


def table(folder):
    columns = [*VERSIONS, *REPAIRS, "default Trainer"]
    rows = []
    for stack in [*STACKS, *EDGES]:
        path = folder / f"{stack}.json"
        if not path.exists():
            sys.exit(f"There is no result for stack {stack}. Run `python3 dev.py matrix` first.")
        seen = json.loads(path.read_text())
        rows.append([seen.get(name, "-" if stack in EDGES and name not in ON_EDGES else "FAILED") for name in columns])
    rows.sort(key=lambda row: [int(part) for part in re.findall(r"\d+", row[0])])
    rows = [[f"`{name}`" if name in REPAIRS else name for name in columns], ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    old = PAGE.read_text()
    new = re.sub(r"^\| Lightning \|.*\n(\|.*\n)*", table(Path(sys.argv[1])), old, count=1, flags=re.MULTILINE)
    if "--check" in sys.argv and new != old:
        sys.exit("docs/support.md differs from the matrix. Run `python3 dev.py support_table`.")
    PAGE.write_text(new)
