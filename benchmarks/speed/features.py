"""Times each feature through each interface, on a small input and on one ten times as large.

It needs Linux and Chromium. The model is a probe on ResNet-18, and the photos are those of
`DATA/biased/styles/test`. Each case starts with an empty cache.
"""

import argparse
import csv
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from playwright.sync_api import sync_playwright

import tokencx
from benchmarks.costs import (
    IN_PASSES,
    Cost,
    cost_in_fork,
    cost_of_command,
    cost_on_server,
    in_passes,
)
from benchmarks.real import server
from benchmarks.storing import store
from tests.web.support import tab, upload
from tokencx_core.catalog import find_model
from tokencx_worker.models.loading import load_network

METHOD = (
    f"The model is a probe on ResNet-18. {IN_PASSES} For HTTP, a job and the page, the cost is the "
    "server's. A long task's job starts a process of its own, whose imports are counted."
)
MODEL, OTHER = "probed", "other"


@dataclass(frozen=True)
class Case:
    """The input of one measurement. `work` also holds the fixed photos of a concept test."""

    work: Path
    photos: Path
    name: str

    @property
    def files(self) -> list[Path]:
        return sorted(self.photos.glob("*/*"))

    @property
    def out(self) -> Path:
        return self.work / "out" / self.name

    def explainer(self, name: str = MODEL) -> tokencx.Explainer:
        """Return an explainer of the model as a user holds it: a timm module in memory."""
        spec = find_model(home := self.work / "home", name)
        module, labels = load_network(home, spec), spec.labels
        return tokencx.Explainer(
            module, labels=labels, input_size=spec.size, mean=spec.mean, std=spec.std, crop=1.0
        )


@dataclass(frozen=True)
class Feature:
    """How each interface runs a feature. A slow feature takes fewer `photos` as its small input."""

    python: Callable[[Case], object] | None = None
    command: Callable[[Case], list[object]] | None = None
    on_server: dict[str, Callable[[Case, tokencx.Client], object]] = field(default_factory=dict)
    photos: int = 24


def each_request(format: str, **options: Any) -> Callable[[Case, tokencx.Client], object]:
    return lambda case, client: [client.export(file, format, **options) for file in case.files]


def job(kind: str, options: Callable[[Case], dict[str, Any]] = lambda _: {}) -> dict[str, Any]:
    def run(case: Case, client: tokencx.Client) -> None:
        client.wait(client.submit(kind, str(case.photos), model=MODEL, **options(case)))

    return {"job": run}


def photo_job(case: Case, client: tokencx.Client) -> object:
    return list(client.results(client.submit_photos(folder=str(case.photos))))


def on_the_page(case: Case, _: tokencx.Client) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with tab(browser, os.environ["TOKENCX_URL"], []) as page:
            page.goto("/")
            for number, file in enumerate(case.files):
                upload(page, file.read_bytes(), f"{number}{file.suffix}")


def writing(*words: object) -> Callable[[Case], list[object]]:
    return lambda case: [*words, case.photos, "--model", MODEL, "--out", case.out]


FEATURES = {
    "explain": Feature(
        lambda case: case.explainer().explain(case.files),
        writing("explain", "--format", "json"),
        {"HTTP": each_request("json"), "job": photo_job},
    ),
    "draw sheets": Feature(
        None, writing("explain", "--format", "png"), {"HTTP": each_request("png")}, photos=8
    ),
    "export regions": Feature(
        None, writing("explain", "--format", "coco"), {"HTTP": each_request("coco")}, photos=8
    ),
    "contributions": Feature(
        lambda case: case.explainer().explain(case.files, contributions=True),
        None,
        {"HTTP": each_request("json", contributions=True), "page": on_the_page},
        photos=2,
    ),
    "build": Feature(
        lambda case: case.explainer().fit(case.photos, per_class=200),
        lambda case: [
            *("banks", "build", case.photos, "--model", MODEL),
            *("--name", case.name, "--per-class", 200),
        ],
        job("build", lambda case: {"name": case.name, "per_class": 200}),
    ),
    "probe": Feature(
        None, lambda case: ["models", "probe", "resnet18", case.photos, "--name", case.name]
    ),
    "audit": Feature(
        lambda case: case.explainer().audit(case.photos, case.out), writing("audit"), job("audit")
    ),
    "repair": Feature(
        lambda case: case.explainer().repair(case.photos, group="style"),
        lambda case: [*writing("repair")(case), "--group", "style", "--name", case.name],
        job("repair", lambda case: {"name": case.name, "group": "style"}),
    ),
    "compare": Feature(
        lambda case: case.explainer().compare(case.photos, case.explainer(OTHER), case.out),
        lambda case: [*writing("compare")(case), "--model", OTHER],
        job("compare", lambda _: {"candidate": OTHER}),
    ),
    "concept test": Feature(
        lambda case: case.explainer().test_concept(
            case.photos, "dog", {"striped": case.work / "striped"}, random=case.work / "random"
        ),
        lambda case: [
            *("concepts", "test", "--images", case.photos, "--model", MODEL, "--out", case.out),
            *("--target", "dog", "--concept", f"striped={case.work / 'striped'}"),
            *("--random", case.work / "random"),
        ],
        job(
            "concept_test",
            lambda case: {
                "target": "dog",
                "concepts": {"striped": case.work / "striped"},
                "random": case.work / "random",
            },
        ),
        photos=12,
    ),
    "evaluate": Feature(
        None, writing("evaluate", "--method", "token_cx", "--metric", "sparseness"), photos=12
    ),
}


class Bench:
    def __init__(self, data: Path, work: Path, stack: ExitStack) -> None:
        self.source, self.work, self.stack = data / "biased" / "styles", work, stack
        for name, folder in ("striped", "textures/striped"), ("random", "one_per_class"):
            (work / name).mkdir()
            for file in sorted((data / folder).iterdir())[:24]:
                shutil.copy(file, work / name)
        at_home = "--home", work / "home"
        for name, split in (MODEL, "train"), (OTHER, "test"):
            probe = "models", "probe", "resnet18", self.source / split, "--name", name
            cost_of_command([*probe, "--per-class", 20, *at_home])
        build = "banks", "build", self.source / "train", "--model", MODEL, "--name", "bank"
        cost_of_command([*build, "--per-class", 20, "--activate", *at_home])
        shutil.rmtree(work / "home" / "cache", ignore_errors=True)
        self.network = load_network(work / "home", find_model(work / "home", MODEL))

    def sample(self, count: int) -> Path:
        """Return a folder of that many photos, with both classes in both styles."""
        if (folder := self.work / f"photos-{count}").exists():
            return folder
        with (self.source / "groups.csv").open() as table:
            rows = [row for row in csv.DictReader(table) if row["file"].startswith("test/")]
        cells: dict[tuple[str, str], list[str]] = {}
        for row in rows:
            cells.setdefault((row["group"], row["label"]), []).append(row["file"])
        lines = ["file,label,style"]
        for number in range(count):
            (style, label), files = sorted(cells.items())[number % len(cells)]
            (folder / label).mkdir(parents=True, exist_ok=True)
            copy = Path(shutil.copy(self.source / files[number // len(cells)], folder / label))
            lines.append(f"{label}/{copy.name},{label},{style}")
        (folder / "labels.csv").write_text("\n".join(lines))
        return folder

    def fresh_home(self, name: str) -> Path:
        return shutil.copytree(self.work / "home", self.work / "homes" / name)

    @cached_property
    def served(self) -> tuple[tokencx.Client, int]:
        settings = {"home": self.fresh_home("server"), "image_roots": self.work, "threads": 1}
        url, pid = self.stack.enter_context(server(models=MODEL, **settings))
        os.environ["TOKENCX_URL"] = url
        return self.stack.enter_context(tokencx.Client(timeout=600)), pid

    def ways(self, feature: Feature) -> Iterator[tuple[str, Callable[[Case], Cost]]]:
        def by_command(case: Case) -> Cost:
            return cost_of_command([*feature.command(case), "--home", self.fresh_home(case.name)])

        def on_server(run: Callable[[Case, tokencx.Client], object], case: Case) -> Cost:
            client, pid = self.served
            return cost_on_server(pid, partial(run, case, client))

        if feature.python:
            yield "Python", lambda case: cost_in_fork(partial(feature.python, case))
        if feature.command:
            yield "command", by_command
        for interface, run in feature.on_server.items():
            yield interface, partial(on_server, run)

    def measure(self, name: str, run: Callable[[Case], Cost], count: int) -> dict[str, float]:
        case = Case(self.work, self.sample(count), f"{name}-{count}".lower().replace(" ", "-"))
        return in_passes(self.network, partial(run, case), count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--through", nargs="+", help="Use only these interfaces, such as HTTP.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        bench = Bench(options.data.resolve(), Path(scratch).resolve(), stack)
        for name in options.only:
            small = FEATURES[name].photos
            for interface, run in bench.ways(FEATURES[name]):
                if options.through and interface not in options.through:
                    continue
                found = [bench.measure(f"{name} {interface}", run, n) for n in (small, 10 * small)]
                print(name, interface, *found, flush=True)
                store("features", {"method": METHOD, f"{name}: {interface}": found})


if __name__ == "__main__":
    main()
