"""The share of a plain request's CPU time that goes into the words of its sentence.

On one thread, photos of `DATA/val` are decoded, explained by `vit_b16_orig` and written as JSON.
The vote, the positions and all grouping of concepts are timed inside those same requests.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.real import SPEC
from benchmarks.storing import store
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_core import answers, summaries
from tokencx_core.images import model_input, read_photo
from tokencx_core.schemas import answer
from tokencx_core.settings import load_settings
from tokencx_core.tasks import Task
from tokencx_worker.explainer import concept_methods
from tokencx_worker.explainer.model_explainer import ModelExplainer
from tokencx_worker.models.loaded import load_model

TIMED = (
    (concept_methods, "vote_on_regions"),
    (answers, "positions_of"),
    (summaries, "group_concepts"),
    (answer, "group_concepts"),
)


def measure(precision: str, paths: list[Path]) -> dict[str, float]:
    settings, spent = load_settings(precision=precision), [0.0]
    bank, names = BankStore(settings.home).open(SPEC, "imagenet"), ConceptNames(settings.home)
    model = load_model(settings, SPEC, may_be_fast=True)
    explainer = ModelExplainer(model, bank, suggestions=settings.home)

    def request(path: Path) -> None:
        photo = read_photo(path, max_pixels=10**9, max_bytes=10**9, at_least=SPEC.photo_side)
        (outcome,) = explainer.explain([Task(model_input(photo, SPEC), SPEC.name)])
        size = answer.ImageSize(width=photo.width, height=photo.height)
        timings = answer.Timings(decode=0, queue=0, compute=0)
        built = answers.build_answer(
            SPEC, "token_cx", outcome, size, (), timings, names.with_suggestions
        )
        built.model_dump_json()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.process_time(), function(*arguments)
            spent[0] += time.process_time() - start
            return result

        return call

    request(paths[0])
    for module, name in TIMED:
        patch.object(module, name, timed(getattr(module, name))).start()
    start = time.process_time()
    for path in paths:
        request(path)
    total = time.process_time() - start
    patch.stopall()
    return {"request_ms": round(1e3 * total / len(paths)), "share": round(spent[0] / total, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    paths = sorted((parser.parse_args().data / "val").glob("*/*"))[::20]
    torch.set_num_threads(1)
    results = {precision: measure(precision, paths) for precision in ("exact", "fast")}
    print(results)
    store("shows", {"method": " ".join(str(__doc__).split()), "photos": len(paths), **results})


if __name__ == "__main__":
    main()
