"""python -m lightning_ddp_patches status [--json]"""

import argparse
import contextlib
import json
import sys

from .diagnostics.status import collect, render


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_ddp_patches")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("status", help="show what is found, and what is patched")
    command.add_argument("--json", action="store_true", help="print the same as JSON")
    options = parser.parse_args()
    try:
        # Whatever Lightning's imports print must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            status = collect()
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    print(json.dumps(status, indent=2) if options.json else render(status))


if __name__ == "__main__":
    main()
