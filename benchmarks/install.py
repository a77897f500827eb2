"""Install a wheel, then this repository's git URL, outside the checkout, and explain a photo."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {"TOKENCX_HOME": str(folder / "home")}

        def run(*command: str | Path) -> bytes:
            return subprocess.check_output(command, cwd=folder, env=environment)

        run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
        venv.create(folder / "venv", with_pip=True)
        pip, tokencx = (folder / "venv" / "bin" / program for program in ("pip", "tokencx"))
        Image.radial_gradient("L").save(folder / "photo.jpg")
        for source in (str(next(folder.glob("*.whl"))), f"git+{ROOT.as_uri()}"):
            run(pip, "install", "--quiet", "--no-compile", source)
            answer = json.loads(run(tokencx, "explain", "photo.jpg", "--target", "golf ball"))
            (item,) = answer["explanations"]
            print(f"{source}: {answer['model']}, bank {item['bank']['name']}", flush=True)
            run(pip, "uninstall", "--quiet", "--yes", "tokencx")


if __name__ == "__main__":
    main()
