"""Install both distributions outside the checkout, from a wheel and from this repository's git URL.

The whole one explains a photo by itself, and then serves the slim one. The git URL holds only what
is committed. Every extra of both is resolved too. Exits with an error if a step fails, or if the
slim install passes its size.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
SLIM_MB = 300
EXPLAIN = "tokencx", "explain", "photo.jpg", "--target", "golf ball"
CLIENT = """
import sys, tokencx
answer = tokencx.Client(sys.argv[1]).explain("photo.jpg", target="golf ball")
loaded = tokencx.Answer.model_validate_json(answer.model_dump_json())
assert answer.regions(min_probability=0)
assert loaded.picture(photo="photo.jpg").size == answer.picture().size
"""


class Environment:
    """A new virtual environment in the current folder."""

    def __init__(self, name: str) -> None:
        self.folder = Path(name).resolve()
        venv.create(self.folder, with_pip=True, clear=True)

    def run(self, program: str, *arguments: str) -> str:
        return subprocess.check_output([self.folder / "bin" / program, *arguments], text=True)

    def megabytes(self) -> float:
        return sum(path.lstat().st_blocks * 512 for path in self.folder.rglob("*")) / 1e6


def sources(project: str) -> dict[str, str]:
    """The wheel is built from the sdist, so that both are tried."""
    out = tempfile.mkdtemp(dir=".")
    build = [sys.executable, "-m", "build", "--outdir", out, ROOT / project]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips want a host
    url += f"#subdirectory={project}" if project else ""
    return {"wheel": next(Path(out).glob("*.whl")).resolve().as_uri(), "git URL": url}


@contextmanager
def serving(environment: Environment, command: str, **variables: str) -> Iterator[str]:
    """The URL of a server, which may still be loading its model."""
    line = [environment.folder / "bin" / "tokencx", command, "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as p:
        try:
            assert p.stderr
            urls = (re.search(r"Listening on (\S+)", logged) for logged in p.stderr)
            yield next(filter(None, urls))[1]
        finally:
            p.kill()


def check_whole() -> Environment:
    whole = Environment("whole")
    for kind, source in sources("").items():
        whole.run("pip", "uninstall", "--quiet", "--yes", "tokencx")
        whole.run("pip", "install", "--quiet", "--no-compile", source)
        answer = json.loads(whole.run(*EXPLAIN))
        bank = answer["explanations"][0]["bank"]["name"]
        print(f"whole, {kind}: {whole.megabytes():,.0f} MB; {answer['model']}, bank {bank}")
    return whole


def check_slim(url: str) -> None:
    for kind, source in sources("packaging/slim").items():
        slim = Environment("slim")
        slim.run("pip", "install", "--quiet", source)
        size = slim.megabytes()
        assert size < SLIM_MB, f"the slim install takes {size:.0f} MB"
        slim.run(*EXPLAIN, "--url", url, "--out", tempfile.mkdtemp(dir="."), "--format", "png,coco")
        slim.run("python", "-c", CLIENT, url)
        alone = subprocess.run([slim.folder / "bin/tokencx", *EXPLAIN[1:]], capture_output=True)
        assert re.fullmatch(rb"error: This command needs torch.*\n", alone.stderr), alone.stderr

        slim.run("pip", "install", "--quiet", f"tokencx-slim[api] @ {source}")
        print(f"slim, {kind}: {size:.0f} MB, and {slim.megabytes():.0f} MB with [api]")
        no_redis = f"unix://{Path('no-redis').resolve()}"  # the banks are listed without one
        with serving(slim, "api", TOKENCX_REDIS_URL=no_redis) as api:
            slim.run("python", "-c", f"import tokencx; assert tokencx.Client({api!r}).banks()")


def check_extras() -> None:
    """Resolve each extra of both distributions, with no download of torch."""
    for project in (ROOT / "pyproject.toml", ROOT / "packaging/slim/pyproject.toml"):
        described = tomllib.loads(project.read_text("utf-8"))["project"]
        for extra in described["optional-dependencies"]:
            resolve = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", str(project)]
            pins = subprocess.check_output([*resolve, "--extra", extra], text=True)
            print(f"{described['name']}[{extra}]: {pins.count('==')} packages")


def main() -> None:
    check_extras()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TOKENCX_HOME"] = str(Path(folder, "home"))
        Image.radial_gradient("L").save("photo.jpg")
        with serving(check_whole(), "serve") as url:
            check_slim(url)


if __name__ == "__main__":
    main()
