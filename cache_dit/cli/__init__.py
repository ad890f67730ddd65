"""The `cache-dit` command. Each subcommand is a module with a `run`, imported only when it is asked for."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from cache_dit.cli.arguments import parse
from cache_dit.cli.errors import CommandError, require

# The extra that each subcommand needs, and what it imports from it.
_NEEDS = {
    "demo": ("demo", "transformers", "accelerate"),
    "compare": ("compare", "transformers", "accelerate", "matplotlib"),
    "tune": ("compare", "transformers", "accelerate"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    # A job scheduler's SIGTERM stops a command as Ctrl-C does, so that finished results are written.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            args = parse(argv)
            if args.command in _NEEDS:
                require(*_NEEDS[args.command])
            return importlib.import_module(f"cache_dit.cli.{args.command}").run(args) or 0
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own flush at exit would fail
        return 0
    except CommandError as error:
        print("cache-dit: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("cache-dit: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
