"""Whether concepts mark the same part of a bird in every photo, and whether their names say which.

DATA holds `birds/<species>/` and `birds/keypoints.csv`. A species' class is its commonest predicted
one. Its first 35 photos make its own banks, and the rest are scored.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mode
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from benchmarks.real import SPEC
from tokencx_bank_store import Bank, BankConfig, BankStore
from tokencx_bank_store.suggestions import Suggestion, Suggestions
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.datasets import read_dataset
from tokencx_core.datasets.keypoints import place_keypoints
from tokencx_core.settings import load_settings
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.scores import concept_maps
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.features.build.fitting import FittedClass, fit_class
from tokencx_worker.features.evaluate.keypoints import PAIRS, mean_nmi
from tokencx_worker.features.evaluate.ledger import Score
from tokencx_worker.features.name.choosing import Chooser
from tokencx_worker.features.name.embedding import embed_class
from tokencx_worker.features.name.exemplar_views import ExemplarViews
from tokencx_worker.features.name.siglip import Siglip
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.reading import PhotoReader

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


def own_bank(home: Path, name: str, like: Bank, target: int, fitted: FittedClass) -> Bank:
    config = BankConfig(model=SPEC.name, rank=fitted.basis.shape[1], block=like.block)
    with BankStore(home).draft(SPEC, name, config) as draft:
        draft.add_class(target, fitted.basis, fitted.strongest.exemplars(), fitted.diagnostics)
        return draft.finish()


def name_fits(names: dict[int, Suggestion], maps: Tensor, points: list[Points]) -> list[bool]:
    """For each concept that is named as a part: whether that is the commonest at its peaks."""
    fits = []
    for concept, guess in names.items():
        shown = zip(maps[:, concept], points, strict=True)
        nearest = Counter(part_at_peak(*each) for each in shown if each[0].any())
        if guess.kind == "part":
            commonest = next((part for part, _ in nearest.most_common()), None)
            fits.append(commonest in FITS.get(guess.name, {guess.name}))
    return fits


def main(home: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bank", default="imagenet")
    options, settings = parser.parse_args(), load_settings()
    model, siglip = load_model(settings, SPEC, may_be_fast=True), Siglip(settings)
    bank, reader = BankStore(settings.home).open(SPEC, options.bank), PhotoReader.of(settings)
    suggested = Suggestions(settings.home, SPEC.name, bank).names()
    chooser, birds = Chooser(siglip, read_vocabulary()), options.data / "birds"
    entries = read_dataset(birds, keypoints=birds / "keypoints.csv").entries
    find = {entry.name: entry.path for entry in entries}.get
    scores: dict[str, list[Score]] = defaultdict(list)
    fits: dict[str, list[bool]] = defaultdict(list)
    all_species = sorted({entry.labels for entry in entries})

    for at, species in enumerate(all_species):
        own = [entry for entry in entries if entry.labels == species]
        _, pixels, sizes = zip(*(reader.read(entry, SPEC) for entry in own), strict=True)
        samples = list(zip(own, sizes, strict=True))
        found = [model.evidence([each], [None], bank.block, bank.recipe) for each in pixels]
        target = mode(int(each.targets) for each in found)
        print(species[0], "as", SPEC.classes[target].label, flush=True)
        for place, each in enumerate(found):
            if int(each.targets) != target:
                found[place] = model.evidence([pixels[place]], [target], bank.block, bank.recipe)
        evidence = torch.cat([each.evidence[:, 0] for each in found])
        points = [
            place_keypoints(entry.keypoints, (sample.width, sample.height), SPEC)
            for entry, sample in zip(own[TO_FIT:], samples[TO_FIT:], strict=True)
        ]
        bases, names = {bank.name: bank.basis(target)}, {bank.name: suggested.get(target, {})}
        for rank in (4, bank.rank, 8):
            fitted = fit_class(evidence[:TO_FIT], samples[:TO_FIT], rank, 0, RECIPES[bank.recipe])
            bases[name := f"own, rank {rank}"] = fitted.basis
            if rank == bank.rank:
                stored = own_bank(home, f"{at}-{len(bases)}", bank, target, fitted)
                views = ExemplarViews(settings, SPEC, stored, find, print)
                names[name] = chooser.choose(species[0], embed_class(views, siglip, target))
        for name, basis in bases.items():
            maps = strengths(evidence[TO_FIT:], torch.tensor(basis), bank.recipe)
            fits[name] += name_fits(names.get(name, {}), maps, points)
            scores[name] += (
                Score.model_construct(photo=entry.name, target=at, values={PAIRS: pairs(*each)})
                for entry, *each in zip(own[TO_FIT:], maps, points, strict=True)
            )

    for name, each in scores.items():
        print(f"{name}: NMI {mean_nmi(each)}")
        if named := fits[name]:
            concepts = bank.rank * len(all_species)
            print(f"  {len(named)} of {concepts} are named as a part, and {sum(named)} names fit")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
