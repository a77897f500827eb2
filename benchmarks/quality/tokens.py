"""The token figures of docs/results.md: on planted tokens, or on real photos in a ViT's codebook.

DATA holds Imagenette's `train/<synset>/` and `val/<synset>/`. OUT keeps the token files and the
reports, and a second run resumes from it.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from tests.worker.features.tokens import planted
from tokencx.cli import main as tokencx
from tokencx_core.settings import load_settings
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.extractor.networks import EXTRACTORS
from tokencx_worker.features.tokens.extractor.run import TrainingPlan
from tokencx_worker.features.tokens.extractor.training import train
from tokencx_worker.features.tokens.inputs.file import read_tokens
from tokencx_worker.features.tokens.questions.bias import measure_bias
from tokencx_worker.features.tokens.questions.importance import Scoring, token_sets

SEEDS, DRAWS, NEUTRAL = 3, 40, 200
TENCH, SPRINGER, CHURCH = "n01440764", "n02102040", "n03028079"


def on_planted(out: Path) -> None:
    context, scoring = RunContext(load_settings()), Scoring(top=planted.CELLS, keep=planted.PLANTED)
    # The default comes last, since the bias below is measured with its last run.
    for extractor, mixed in (("convolutional", True), *((e, False) for e in reversed(EXTRACTORS))):
        name = f"{extractor}, mixed" if mixed else extractor
        found, accuracies = Counter(), []
        for seed in range(SEEDS):
            file = planted.write_labelled(out / "planted", seed=seed, mixed=mixed)
            run = train(
                context, file, out / f"{name}{seed}", TrainingPlan(extractor=extractor, seed=seed)
            )
            accuracies.append(run.record.accuracy.value)
            for each in token_sets(run, range(len(planted.CONCEPTS)), scoring):
                own = set(planted.own(each.concept))
                found["planted"] += len(own)
                found["chosen"] += len(own & set(each.tokens.tolist()))
                found["by frequency"] += len(own & set(each.frequent.tolist()))
        print(f"{name}: accuracy {np.mean(accuracies):.3f}, {dict(found)}", flush=True)

    rng = np.random.default_rng(0)
    for share, keep in product((0.8, 0.5), (planted.PLANTED, 10)):
        scoring = replace(scoring, keep=keep)
        answers = []
        for draw in range(DRAWS):
            first = rng.binomial(NEUTRAL, share)
            neutral = planted.write_neutral(out / "n", {0: first, 1: NEUTRAL - first}, SEEDS + draw)
            answers.append(measure_bias(run, neutral, None, planted.CONCEPTS[:2], scoring))
        ratio, delta = (
            np.median([answer["neutral"][name]["value"] for answer in answers])
            for name in ("ratio", "delta")
        )
        verdicts = dict(Counter(answer["leans_to"] or answer["verdict"] for answer in answers))
        print(
            f"{share=}, {keep=}: median ratio {ratio:.2f}, delta {delta:.3f}, {verdicts}",
            flush=True,
        )


def on_photos(data: Path, out: Path) -> None:
    def tokens(*words: object) -> None:
        print("\ntokencx tokens", *words, flush=True)
        if code := tokencx(["tokens", *map(str, words)]):
            raise SystemExit(code)

    made, run = out / "vit.safetensors", out / "run"
    if not made.exists():
        tokens("from-vit", data / "train", "--model=vit_b16_orig", "--per-class=80", "--out", made)
    tokens("train", made, "--out", run)
    tokens("concepts", run)
    tokens("check", run, "--judge=resnet18")
    tokens("search", run, "--concept=tench", "--judge=resnet18")

    for synset in (TENCH, SPRINGER, CHURCH):
        if not (out / synset).exists():
            tokens("encode", data / "val" / synset, "--like", made, "--out", out / synset)
    first, second = read_tokens(out / TENCH), read_tokens(out / SPRINGER)
    for springers in (6, 24):
        grids = first.tokens.new_tensor(np.vstack([first.tokens[:24], second.tokens[:springers]]))
        labels = grids.new_full((len(grids),), -1)
        mix = replace(first, tokens=grids, labels=labels, distances=None, photos=())
        mix.write(neutral := out / f"24-to-{springers}")
        groups = "--group", TENCH, "--group", SPRINGER
        tokens("bias", run, neutral, *groups, "--null", out / CHURCH, "--out", f"{neutral}-report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="without it, the planted tokens")
    parser.add_argument("--out", type=Path, help="default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (out := options.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        on_photos(options.data, out) if options.data else on_planted(out)


if __name__ == "__main__":
    main()
