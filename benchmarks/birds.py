"""Whether concepts mark the same part of a bird in every photo, and whether their names say which.

DATA holds `birds/<species>/` and `birds/keypoints.csv`. A species' first 35 photos settle its
class, the commonest predicted one, and are what its own banks are built from. The rest are scored.
"""

import argparse
from collections import Counter
from pathlib import Path
from statistics import mean, mode

import torch
from torch import Tensor

from benchmarks.real import SPEC
from tokencx_bank_store import BankStore
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.datasets import read_dataset
from tokencx_core.datasets.keypoints import place_keypoints
from tokencx_core.settings import load_settings
from tokencx_worker.building.fitting import fit_class
from tokencx_worker.engine.concepts import concept_maps
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.recipes import RECIPES
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.models.loaded import load_model
from tokencx_worker.photos.reading import Reader
from tokencx_worker.research.evaluation.keypoints import PAIRS, mean_nmi
from tokencx_worker.research.evaluation.ledger import Score

TO_FIT = 35
# The keypoints that a name stands for, where it is not itself one.
FITS = {
    "head": {"crown", "forehead", "eye", "nape", "beak"},
    "neck": {"nape", "throat"},
    "legs": {"leg"},
}
Points = list[tuple[str, int, int]]


def strengths(evidence: Tensor, basis: Tensor, recipe: str) -> Tensor:
    """[photos, rank, rows, columns], as `tokencx evaluate` takes them."""
    tables = prepare(basis[None], RECIPES[recipe].exclusivity)
    found = [
        concept_maps(solve(rows, tables), tables.energy_form, rows, RECIPES[recipe])
        for rows in evidence.split(1)
    ]
    return torch.cat([m.scores[..., None] * m.heatmaps for m in found]).unflatten(-1, SPEC.grid)


def pairs(maps: Tensor, points: Points) -> list[tuple[str, int]]:
    strongest = upsample(maps, SPEC.size).argmax(dim=0)
    return [(part, int(strongest[row, column])) for part, row, column in points]


def part_at_peak(heat: Tensor, points: Points) -> str:
    row, column = (SPEC.patch_size * (at + 0.5) for at in divmod(int(heat.argmax()), SPEC.grid[1]))
    return min(points, key=lambda point: (point[1] - row) ** 2 + (point[2] - column) ** 2)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bank", default="imagenet")
    options, settings = parser.parse_args(), load_settings()
    model = load_model(settings, SPEC, may_be_fast=True)
    bank, reader = BankStore(settings.home).open(SPEC, options.bank), Reader(settings, SPEC, 1)
    suggested = Suggestions(settings.home, SPEC.name, bank).names()
    birds = options.data / "birds"
    entries = read_dataset(birds, keypoints=birds / "keypoints.csv").entries
    scores: dict[str, list[Score]] = {}
    fits, shares, concepts = [], [], 0

    for at, species in enumerate(sorted({entry.labels for entry in entries})):
        own = [entry for entry in entries if entry.labels == species]
        samples, pixels = zip(*map(reader.sample, own), strict=True)
        found = [model.evidence([each], [None], bank.block, bank.recipe) for each in pixels]
        target = mode(int(each.targets) for each in found[:TO_FIT])
        for place, each in enumerate(found):
            if int(each.targets) != target:
                found[place] = model.evidence([pixels[place]], [target], bank.block, bank.recipe)
        evidence = torch.cat([each.evidence[:, 0] for each in found])
        points = [
            place_keypoints(entry.keypoints, (sample.width, sample.height), SPEC)
            for entry, sample in zip(own[TO_FIT:], samples[TO_FIT:], strict=True)
        ]
        bases = {bank.name: bank.basis(target)}
        for rank in (4, 8):
            fitted = fit_class(evidence[:TO_FIT], samples[:TO_FIT], rank, 0, RECIPES[bank.recipe])
            bases[f"own, rank {rank}"] = fitted.basis
        maps = {
            name: strengths(evidence[TO_FIT:], torch.tensor(basis), bank.recipe)
            for name, basis in bases.items()
        }
        for name, of_photos in maps.items():
            scores.setdefault(name, []).extend(
                Score.model_construct(photo=entry.name, target=at, values={PAIRS: pairs(*each)})
                for entry, *each in zip(own[TO_FIT:], of_photos, points, strict=True)
            )
        print(species[0], "as", SPEC.classes[target].label, flush=True)
        concepts += bank.rank
        for concept, guess in suggested.get(target, {}).items():
            shown = zip(maps[bank.name][:, concept], points, strict=True)
            nearest = Counter(part_at_peak(*each) for each in shown if each[0].any())
            print(f"  {concept} {guess.name} ({guess.confidence:.2f}): {nearest.most_common(3)}")
            if guess.kind == "part" and nearest:
                meant = FITS.get(guess.name, {guess.name})
                fits.append(nearest.most_common(1)[0][0] in meant)
                shares.append(sum(nearest[part] for part in meant) / nearest.total())

    for name, each in scores.items():
        print(f"NMI of {name}, {len(each)} photos: {mean_nmi(each)}")
    if fits:
        print(f"Named as a part: {len(fits)} of {concepts} concepts.")
        print(f"The name fits the commonest keypoint at the peak: {mean(fits):.3f}")
        print(f"The share of single peaks that it fits: {mean(shares):.3f}")


if __name__ == "__main__":
    main()
