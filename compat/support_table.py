"""usage: python -m compat.support_table RESULTS [--check]. Writes the tables in docs/support.md."""

import json
import re
import sys
from pathlib import Path

from .stacks import EDGES, STACKS

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
VERSIONS = ["Lightning", "torch", "Python"]
GRADIENTS = [
    "manual_backward",
    "automatic_backward",
    "rebuild_buckets",
    "skipped_batch",
    "model_to_device",
    "spawn_memory",
    "static_graph",
    "buffers",
    "fabric",
    "patch_ddp",
    "default Trainer",
]
JOBS = [
    "samplers",
    "set_epoch",
    "uneven_inputs",
    "logged_values",
    "monitored_values",
    "stop_together",
    "progress_bar",
    "cpu_tensors",
    "rank_seeds",
    "keep_order",
    "exact_evaluation",
]


def table(folder, versions, repairs):
    rows = []
    for stack in [*STACKS, *EDGES]:
        path = folder / f"{stack}.json"
        if not path.exists():
            sys.exit(f"There is no result for stack {stack}. Run `python3 dev.py matrix` first.")
        seen = json.loads(path.read_text())
        rows.append([seen.get(name, "FAILED") for name in (*versions, *repairs)])
    rows.sort(key=lambda row: [int(part) for part in re.findall(r"\d+", row[0])])
    head = [*versions, *(name if " " in name else f"`{name}`" for name in repairs)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


if __name__ == "__main__":
    old, results = PAGE.read_text(), Path(sys.argv[1])
    tables = iter([table(results, VERSIONS, GRADIENTS), table(results, VERSIONS[:1], JOBS)])
    new = re.sub(r"^\| Lightning \|.*\n(\|.*\n)*", lambda _: next(tables), old, flags=re.MULTILINE)
    if "--check" in sys.argv and new != old:
        sys.exit("docs/support.md differs from the matrix. Run `python3 dev.py support_table`.")
    PAGE.write_text(new)
