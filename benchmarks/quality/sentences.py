"""Whether the words in the leading sentence are true of the photo.

`vit_b16_orig` explains its predicted class with the bank `imagenet`, in the precision `fast` and
without contributions. The vote was tuned on every second photo of `DATA/birds`, `DATA/cars` and
`DATA/masks`, and this scores the others. On birds and cars, a word is judged against the keypoints
or the part masks, at the peak of its group's strongest concept. Words that those labels cannot
judge, such as "body", count for nothing. For 60 photos of random classes, 40 of skin and 40 X-rays,
a vision-language model looked at the drawn region of each word, so those judgments are
model-labelled. A word is true there only if most of its region lies on that thing. On skin and
X-rays the words on all cards count, not only those in the sentence. Intervals are Wilson's, at
95 %. The check for out-of-domain photos and the number of likely classes were set on the tuning
photos, but after a first run on the birds, cars and random classes that are scored here.
"""

import argparse
import csv
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.real import SPEC
from benchmarks.storing import store
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_core.answers import build_answer
from tokencx_core.datasets.keypoints import Keypoint, read_keypoints
from tokencx_core.exports.overlays import group_layer
from tokencx_core.exports.pictures import fit
from tokencx_core.images import model_input, read_photo
from tokencx_core.schemas.answer import ExplainAnswer, ImageSize, Peak, Timings
from tokencx_core.settings import load_settings
from tokencx_core.summaries import Group, group_concepts, summarise
from tokencx_core.tasks import Task
from tokencx_worker.explainer.model_explainer import ModelExplainer
from tokencx_worker.models.loaded import load_model
from tokencx_worker.validation.rates import rate

JUDGMENTS = Path(__file__).with_name("sentences.csv")  # photo, word, is_true

# The keypoints or mask values of which a word is true. Any word that is listed nowhere is false.
BIRD_PARTS = {
    **{part: {part} for part in ("beak", "belly", "breast", "eye", "leg", "tail", "wing")},
    "head": {"crown", "forehead", "eye", "nape", "beak"},
    "crest": {"crown"},
    "neck": {"nape", "throat"},
    "back": {"back", "wing"},
}
CAR_PARTS = {
    "bumper": {1},
    "window": {2, 3},
    "door": {3},
    "hood": {4},
    "headlight": {7},
    "tail light": {7},
    "mirror": {8},
    "wheel": {9},
}
# The labels can neither confirm nor refute these, so they count for nothing.
UNJUDGED = {
    *("body", "roof", "grille", "number plate", "cab", "cargo body", "seat", "logo", "text"),
    *("background", "branch", "foliage", "flower", "grass", "ground", "rock", "sky", "water"),
}

Judge = Callable[[str, Peak], bool]


def judge_bird(points: Sequence[Keypoint]) -> Judge:
    """A word is true if it fits the keypoint that is nearest to the peak."""

    def is_true(word: str, peak: Peak) -> bool:
        nearest = min(points, key=lambda p: (p.x - peak.x) ** 2 + (p.y - peak.y) ** 2)
        return nearest.part in BIRD_PARTS.get(word, ())

    return is_true


def judge_car(mask_file: Path) -> Judge:
    """A word is true if that part lies within one patch's length of the peak."""
    mask = np.array(Image.open(mask_file).resize(SPEC.size, Image.Resampling.NEAREST))

    def is_true(word: str, peak: Peak) -> bool:
        side = SPEC.patch_size
        y, x = (side * at + side // 2 for at in divmod(peak.patch_id, SPEC.grid[1]))
        near = mask[max(y - side, 0) : y + side, max(x - side, 0) : x + side]
        return bool(np.isin(near, [*CAR_PARTS.get(word, ())]).any())

    return is_true


def worded_groups(answer: ExplainAnswer, *, in_sentence: bool = True) -> list[Group]:
    """Return the groups that have a word: those in the sentence, or those on all cards."""
    found = answer.explanations[0]
    said = {words.concepts for words in summarise(found)}
    groups = (group for group in group_concepts(found) if group.title_from)
    return [group for group in groups if group.concepts in said or not in_sentence]


def proportion(outcomes: Iterable[object]) -> dict[str, object] | None:
    if (found := rate(outcomes)) is None:
        return None
    value, *interval = (round(each, 3) for each in (found.value, *found.interval))
    return {"value": value, "interval": interval, "count": found.count, "of": found.photos}


def against_labels(judged: Sequence[tuple[ExplainAnswer, Judge]]) -> dict[str, object]:
    def verdicts(answer: ExplainAnswer, judge: Judge, in_sentence: bool) -> list[tuple[str, bool]]:
        peaks = {concept.id: concept.peak for concept in answer.explanations[0].concepts}
        return [
            (group.title, judge(group.title, peaks[group.concepts[0]]))
            for group in worded_groups(answer, in_sentence=in_sentence)
            if group.title not in UNJUDGED
        ]

    sentences = [verdicts(*each, in_sentence=True) for each in judged]
    words = [verdict for sentence in sentences for verdict in sentence]
    on_cards = [verdict for each in judged for verdict in verdicts(*each, in_sentence=False)]
    return {
        "true_part_names": proportion(is_true for _, is_true in words),
        "sentences_with_a_part_name": proportion(sentences),
        "true_part_names_on_all_cards": proportion(is_true for _, is_true in on_cards),
        "words": dict(Counter(word for word, _ in words).most_common()),
        "false_words": dict(Counter(word for word, is_true in words if not is_true).most_common()),
    }


def by_looking(
    answers: dict[Path, ExplainAnswer], data: Path, folder: Path, *, in_sentence: bool
) -> dict[str, object]:
    """Score the sentences by `JUDGMENTS`. A word that it lacks is drawn into `folder` instead."""
    with JUDGMENTS.open(encoding="utf-8", newline="") as file:
        known = {(row["photo"], row["word"]): row["is_true"] == "1" for row in csv.DictReader(file)}
    sentences = []
    for path, answer in answers.items():
        name, groups = (
            path.relative_to(data).as_posix(),
            worded_groups(answer, in_sentence=in_sentence),
        )
        sentences.append([known.get((name, group.title)) for group in groups])
        for group in (group for group in groups if (name, group.title) not in known):
            photo = Image.open(path).convert("RGBA")
            photo = photo.resize(fit(*photo.size, 400))
            photo.alpha_composite(group_layer(answer, answer.explanations[0], group, photo.size))
            folder.mkdir(parents=True, exist_ok=True)
            photo.save(folder / f"{name.replace('/', '+')},{group.title}.png")
    return {
        "with_a_false_word": proportion(False in each for each in sentences),
        "with_a_word": proportion(sentences),
        "unjudged_words": sum(each.count(None) for each in sentences),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="Words that need a judgment are drawn here.")
    parser.add_argument("--per-species", type=int, default=18)
    options, settings = parser.parse_args(), load_settings(precision="fast")
    model = load_model(settings, SPEC, may_be_fast=True)
    explainer = ModelExplainer(model, BankStore(settings.home).open(SPEC, "imagenet"))
    names, timings = ConceptNames(settings.home), Timings(decode=0, queue=0, compute=0)

    def explain(path: Path) -> ExplainAnswer:
        photo = read_photo(path, max_pixels=10**9, max_bytes=10**9, at_least=SPEC.photo_side)
        (outcome,) = explainer.explain([Task(model_input(photo, SPEC), SPEC.name)])
        size = ImageSize(width=photo.width, height=photo.height)
        return build_answer(SPEC, "token_cx", outcome, size, (), timings, names.with_suggestions)

    birds, cars, points = options.data / "birds", options.data / "cars", defaultdict(list)
    for point in read_keypoints(birds / "keypoints.csv"):
        points[birds / point.file].append(point)
    held_out = [sorted(each.glob("*.webp"))[1::2] for each in sorted(birds.glob("*/"))]
    results = {
        "method": " ".join(str(__doc__).split()),
        "birds": against_labels(
            [
                (explain(path), judge_bird(points[path]))
                for species in held_out
                for path in species[: options.per_species]
            ]
        ),
        "cars": against_labels(
            [
                (explain(path), judge_car(cars / "masks" / f"{path.stem}.png"))
                for path in sorted(cars.glob("images/*"))[1::2]
            ]
        ),
    }
    masked = sorted(options.data.glob("masks/images/*"))[1::2]
    looked_at = {"random_classes": random.Random(0).sample(masked, 60)}
    for name in ("skin", "xrays"):
        paths = sorted((options.data / "biased" / name).glob("test/*/*"))
        looked_at[name] = paths[1 :: len(paths) // 40][:40]
    for name, paths in looked_at.items():
        answers = {path: explain(path) for path in paths}
        results[name] = by_looking(
            answers, options.data, options.folder, in_sentence=paths[0] in masked
        )
    print(results)
    if any(options.folder.glob("*.png")):
        raise SystemExit(f"Judge the pictures in {options.folder} in {JUDGMENTS}, and delete them.")
    store("sentences", results)


if __name__ == "__main__":
    main()
