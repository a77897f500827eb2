"""Whether the words in the leading sentence are true of the photo.

DATA holds `birds/` with `keypoints.csv`, `cars/` with masks of their parts, and `biased/skin` and
`biased/xrays`. The vote was tuned on every second bird and car, and this scores the others. A word
is judged at the peak of its group's strongest concept.
"""

import argparse
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.real import SPEC
from benchmarks.storing import store
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_core.answers import build_answer
from tokencx_core.datasets.keypoints import Keypoint, read_keypoints
from tokencx_core.exports.overlays import overview_layer
from tokencx_core.exports.pictures import fit
from tokencx_core.images import model_input, read_photo
from tokencx_core.schemas.answer import ExplainAnswer, ImageSize, Peak, Timings
from tokencx_core.settings import load_settings
from tokencx_core.tasks import Task
from tokencx_worker.explainer.model_explainer import ModelExplainer
from tokencx_worker.models.loaded import load_model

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


def words_of(answer: ExplainAnswer) -> list[tuple[str, Peak]]:
    found = answer.explanations[0]
    peaks = {concept.id: concept.peak for concept in found.concepts}
    return [(part.text, peaks[part.concepts[0]]) for part in found.summary_parts if part.suggested]


def figures(judged: Sequence[tuple[ExplainAnswer, Judge]]) -> dict[str, object]:
    verdicts = [
        [(word, is_true(word, peak)) for word, peak in words_of(answer) if word not in UNJUDGED]
        for answer, is_true in judged
    ]
    words = [verdict for sentence in verdicts for verdict in sentence]
    return {
        "photos": len(judged),
        "part_names": len(words),
        "true": round(sum(is_true for _, is_true in words) / len(words), 3),
        "sentences_with_a_part_name": round(sum(map(bool, verdicts)) / len(judged), 3),
        "false_words": dict(Counter(word for word, is_true in words if not is_true).most_common()),
    }


def draw(answers: dict[Path, ExplainAnswer], folder: Path) -> dict[str, int]:
    """Draw the overlay of each sentence that holds a word, to be judged by looking."""
    folder.mkdir(parents=True, exist_ok=True)
    worded = {path: answer for path, answer in answers.items() if words_of(answer)}
    for path, answer in worded.items():
        found, photo = answer.explanations[0], Image.open(path).convert("RGBA")
        photo = photo.resize(fit(*photo.size, 400))
        photo.alpha_composite(overview_layer(answer, found, photo.size))
        photo.save(folder / f"{path.stem}.png")
        print(path.stem, found.summary)
    return {"photos": len(answers), "sentences_with_a_word": len(worded)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--per-species", type=int, default=18)
    parser.add_argument(
        "--draw", type=Path, help="Draw 60 held-out photos' words into this folder."
    )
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
        "birds": figures(
            [
                (explain(path), judge_bird(points[path]))
                for species in held_out
                for path in species[: options.per_species]
            ]
        ),
        "cars": figures(
            [
                (explain(path), judge_car(cars / "masks" / f"{path.stem}.png"))
                for path in sorted(cars.glob("images/*"))[1::2]
            ]
        ),
    }
    for name in ("skin", "xrays"):
        paths = sorted((options.data / "biased" / name).glob("test/*/*"))
        said = [words_of(explain(path)) for path in paths[:: len(paths) // 40][:40]]
        words = Counter(word for sentence in said for word, _ in sentence)
        results[name] = {"photos": len(said), "words": dict(words)}
    if options.draw:
        paths = random.Random(0).sample(sorted(options.data.glob("masks/images/*"))[1::2], 60)
        results["random_classes"] = draw({path: explain(path) for path in paths}, options.draw)
    print(results)
    store("sentences", results)


if __name__ == "__main__":
    main()
