"""A class with few photos borrows from the classes whose parts look like its own.

Every class leaves a sketch: a dozen directions that sum up its evidence, each as long as its share
of one photo. A class with few photos keeps its evidence on disk until all sketches are there. Its
fit then takes the sketches of its nearest classes as further rows, which steady a concept that its
own photos show, and weigh too little to bring in one that they lack.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_core.datasets import Entry
from tokencx_core.writes import write_atomically, writing
from tokencx_worker.engine.solvers.nmf import factorise_each
from tokencx_worker.engine.solvers.nnls import prepare, solve_until_settled
from tokencx_worker.features.build.exemplars import Sized

FEW_PHOTOS = 40  # from here on, borrowing gains next to nothing
_SKETCH_RANK, _SKETCH_EPOCHS = 12, 10
_EXCLUSIVITY = 0.5  # so that each patch counts for about one direction
_LENDERS, _PHOTOS_A_LENDER = 8, 1.5
_LEAST_LIKENESS = 0.17  # unrelated ImageNet classes reach about 0.1, and two songbirds 0.4


class Loan(NamedTuple):
    rows: Tensor  # [rows, channels]
    lenders: list[int]  # the most alike first


def sketch(evidence: Tensor) -> Tensor:
    """Summarize a class's evidence, [photos, patches, channels], as [directions, channels]."""
    rows = evidence.flatten(0, 1)
    rows = rows[(lengths := rows.norm(dim=1)) >= lengths.median()]  # the rest weigh next to nothing
    tables = prepare(factorise_each(rows[None], _SKETCH_RANK, _SKETCH_EPOCHS), _EXCLUSIVITY)
    shares: Tensor = solve_until_settled(rows, tables).norm(dim=1) / len(evidence) ** 0.5
    return tables.columns[0] * shares[:, None]


class Lending:
    """One file for each class, in a draft's folder, so that a build resumes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, class_id: int, evidence: Tensor, photos: Sequence[Sized]) -> bool:
        """Store the class's sketch. Return whether it has so few photos that its fit must wait."""
        tensors, kept = {"sketch": sketch(evidence)}, []
        if len(photos) < FEW_PHOTOS:
            tensors["evidence"] = evidence.half()
            kept = [(entry.name, *size) for entry, size in photos]
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            write_atomically(self._file(class_id), save(tensors, {"photos": json.dumps(kept)}))
        return bool(kept)

    def is_waiting(self, class_id: int) -> bool:
        """Return whether the class's evidence is stored here, to be fitted later."""
        try:
            with safe_open(self._file(class_id), "pt") as file:
                return "evidence" in file.keys()  # noqa: SIM118
        except (FileNotFoundError, SafetensorError):
            return False

    def kept(self, class_id: int, entries: Sequence[Entry]) -> tuple[list[Sized], Tensor]:
        """Return the photos and the evidence of a class that waits."""
        by_name = {entry.name: entry for entry in entries}
        with safe_open(self._file(class_id), "pt") as file:
            kept = json.loads(file.metadata()["photos"])
            photos = [(by_name[name], (width, height)) for name, width, height in kept]
            return photos, file.get_tensor("evidence").float()

    def loan(self, class_id: int) -> Loan:
        """Return the sketches of the most similar classes. Call it only after the last `add`."""
        ids, sketches, centred = self._sketches
        likeness = _likeness(sketches[at := ids.index(class_id)], centred[at], centred)
        likeness[at] = -1
        nearest = likeness.argsort(descending=True, stable=True)[:_LENDERS]
        nearest = nearest[likeness[nearest] >= _LEAST_LIKENESS]
        rows = sketches[nearest].flatten(0, 1) * _PHOTOS_A_LENDER**0.5
        return Loan(rows, [ids[place] for place in nearest.tolist()])

    @cached_property
    def _sketches(self) -> tuple[list[int], Tensor, Tensor]:
        ids, parts = sorted(int(path.stem) for path in self._folder.glob("*.safetensors")), []
        for class_id in ids:
            with safe_open(self._file(class_id), "pt") as file:
                parts.append(file.get_tensor("sketch").clone())
        sketches = torch.stack(parts)
        return ids, sketches, normalize(sketches - sketches.mean(dim=-1, keepdim=True), dim=-1)

    def _file(self, class_id: int) -> Path:
        return self._folder / f"{class_id}.safetensors"


def _likeness(own: Tensor, centred: Tensor, others: Tensor) -> Tensor:
    """Return for each class the mean correlation of our directions with its closest ones."""
    best = (others @ centred.T).amax(dim=1)
    return best @ normalize(own.square().sum(dim=1), p=1, dim=0)
