"""Runs one benchmark: `python -m benchmarks speed.explain DATA`. Without a name, lists them all."""

import ast
import runpy
import sys
from pathlib import Path

FILES = {
    f"{file.parent.name}.{file.stem}": file
    for folder in ("speed", "quality")
    for file in sorted(Path(__file__).with_name(folder).glob("[a-z]*.py"))
}


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in FILES:
        runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
        return
    print(__doc__, end="\n\n")
    for name, file in FILES.items():
        summary = (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]
        print(f"{name}\n    {summary}")
    sys.exit(2 if sys.argv[1:] not in ([], ["--help"]) else 0)


main()
