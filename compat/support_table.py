"""usage: python -m compat.support_table RESULTS [--check]. Writes the tables in docs/support.md."""

import itertools
import json
import re
import sys
from pathlib import Path

from .stacks import EDGES, STACKS

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
VERSIONS = ["Lightning", "torch", "Python"]


def read_results(folder):
    """Return what each release's run has recorded, the oldest release first."""
    runs = []
    for stack in [*STACKS, *EDGES]:
        path = folder / f"{stack}.json"
        if not path.exists():
            sys.exit(f"There is no result for stack {stack}. Run `python3 dev.py matrix` first.")
        runs.append(json.loads(path.read_text()))
    return sorted(runs, key=lambda run: [int(part) for part in re.findall(r"\d+", run["Lightning"])])


def table(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def table_of_releases(runs):
    stacks = itertools.groupby(runs, key=lambda run: (run["torch"], run["Python"]))
    return table(VERSIONS, [[", ".join(run["Lightning"] for run in group), *stack] for stack, group in stacks])


def table_of_results(runs):
    rows = []
    for name in sorted({name for run in runs for name in run}.difference(VERSIONS)):
        ranges = []
        for result, group in itertools.groupby(runs, key=lambda run, name=name: run.get(name, "FAILED")):
            releases = [run["Lightning"] for run in group]
            span = " to ".join(dict.fromkeys([releases[0], releases[-1]]))
            ranges.append(f"{result} on {'all' if len(releases) == len(runs) else span}")
        rows.append([name if " " in name else f"`{name}`", "; ".join(ranges)])
    return table(["Job", "Result"], rows)


if __name__ == "__main__":
    old, runs = PAGE.read_text(), read_results(Path(sys.argv[1]))
    tables = iter([table_of_releases(runs), table_of_results(runs)])
    new = re.sub(r"^(\|.*\n)+", lambda _: next(tables), old, flags=re.MULTILINE)
    if "--check" in sys.argv and new != old:
        sys.exit("docs/support.md differs from the matrix. Run `python3 dev.py support_table`.")
    PAGE.write_text(new)
