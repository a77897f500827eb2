"""Takes the source from the project's root, of which an sdist holds a copy in `source/`."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        root = here / "source" if (here / "PKG-INFO").exists() else here.parents[1]
        whole = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
        packages = whole["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        if self.target_name == "sdist":
            places = {name: f"source/{name}" for name in (*packages, "pyproject.toml", "LICENSE")}
        else:
            places = {name: Path(name).name for name in packages}
            build_data["extra_metadata"][str(root / "LICENSE")] = "LICENSE"
        build_data["force_include"] |= {str(root / name): to for name, to in places.items()}
