"""The torch2xla command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch2xla", description="Run PyTorch models on XLA.")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "compile a model, and compare its answers and speed with eager's"
    checking = commands.add_parser("check", help=about, description=about)
    checking.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder (default: a built-in transformer, with no download)",
    )
    checking.add_argument("--train", action="store_true", help="also check a training step")
    checking.add_argument("--verbose", action="store_true", help="also list the traced files")
    about = "show versions and devices, and the fix for each problem found"
    commands.add_parser("doctor", help=about, description=about)
    arguments = parser.parse_args(argv)

    # torch and JAX take seconds to import, which --help need not wait for.
    if arguments.command == "doctor":
        from torch2xla.cli import doctor

        return doctor.main()

    from torch2xla.cli.check import check
    from torch2xla.errors import Error

    try:
        return 0 if check(arguments.model, arguments.train, arguments.verbose) else 1
    except Error as error:
        print(f"torch2xla check: {error}", file=sys.stderr)
        return 2
