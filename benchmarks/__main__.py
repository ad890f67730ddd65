"""List the benchmarks, or run one: `python -m benchmarks [NAME [ARGUMENT ...]]`."""

import ast
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent


def docstring(path):
    return ast.get_docstring(ast.parse(path.read_bytes())) or ""


def first_line(path):
    return docstring(path).partition("\n")[0]


def scripts():
    """Each benchmark's path, by name. A benchmark is a script whose docstring gives the command that runs it."""
    found = {".".join(path.relative_to(HERE).with_suffix("").parts): path for path in sorted(HERE.rglob("[!_]*.py"))}
    return {name: path for name, path in found.items() if f"benchmarks.{name}" in docstring(path).replace("/", ".")}


def main():
    known = scripts()
    if sys.argv[1:] and sys.argv[1] in known:
        del sys.argv[0]
        return runpy.run_module(f"benchmarks.{sys.argv[0]}", run_name="__main__", alter_sys=True)
    for folder in sorted({path.parent for path in known.values()}):
        print(f"\n{first_line(folder / '__init__.py')}")
        for name in (name for name, path in known.items() if path.parent == folder):
            print(f"  {name:28}{first_line(known[name])}")
    print("\nRun one with `python -m benchmarks NAME`. Its docstring gives its arguments, and what it needs.")
    if sys.argv[1:] and sys.argv[1] not in ("-h", "--help"):
        sys.exit(f"There is no benchmark called {sys.argv[1]!r}.")


if __name__ == "__main__":
    main()
