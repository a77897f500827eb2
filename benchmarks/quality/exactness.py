"""What speed must not cost: exactness, the pointing game, and agreement of the shortcuts.

DATA holds `val/<synset>/*.jpg` and `val/boxes.csv`.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.real import SPEC, box_mask, boxes_by_photo, pixels_of, real_vit, starter
from benchmarks.speed import decoding
from tests.oracles import normalised, plain_evidence, scipy_activations
from tokencx_worker.engine.concepts.evidence import compute_evidence
from tokencx_worker.engine.maps import correlation, upsample
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.engine.tuned.checked import int8_engine


class Quality:
    def __init__(self, data: Path, bank: str) -> None:
        self.folder = data / "val"
        self.boxes = boxes_by_photo(self.folder)
        self.pixels = pixels_of(list(self.boxes))
        synsets = [rows[0].label for rows in self.boxes.values()]
        self.targets = torch.tensor([[SPEC.classes.resolve(name).class_id] for name in synsets])
        self.vit, self.bank = real_vit(), starter(bank)
        self.engine = Engine(self.vit)

    def run_exactness(self) -> None:
        evidence_errors, solver_errors = [], []
        for photo, target in zip(self.pixels[::25], self.targets[::25], strict=True):
            ours = compute_evidence(self.vit, photo[None], target[None], SPEC.block).evidence[0]
            plain = plain_evidence(self.vit.network, normalised(photo), int(target), SPEC.block)[2]
            evidence_errors.append(float((ours[0] - plain).abs().max()))
            basis = torch.tensor(starter().basis(int(target)))
            codes = solve(ours, prepare(basis[None]))[0].T.numpy()
            solver_errors.append(np.abs(codes - scipy_activations(ours[0], basis)).max())
        print(f"Largest difference on {len(solver_errors)} photos:")
        print(f"  evidence against plain autograd {max(evidence_errors):.1e}")
        print(f"  NNLS against scipy {max(solver_errors):.1e}")

    def run_pointing(self) -> None:
        """The true class's saliency, in float32 and with `TOKENCX_PRECISION=fast`."""
        inside = torch.stack([box_mask(boxes) for boxes in self.boxes.values()])
        centre = inside[:, SPEC.input_size // 2, SPEC.input_size // 2].float().mean()
        print(f"Pointing game on {len(inside)} photos; the centre: {centre:.1%}")
        engines = {
            "exact": self.engine,
            "fast": int8_engine(self.vit, self.engine.batch, SPEC.block),
        }
        found = {}
        for name, engine in engines.items():
            found[name] = engine.explain(self.pixels, self.targets, self.bank, SPEC.block)
            maps = upsample(found[name].maps.saliency.unflatten(1, self.vit.grid), self.vit.size)
            hits = inside.flatten(1).gather(1, maps.flatten(1).argmax(dim=1, keepdim=True))
            print(f"  {name}: {hits.float().mean():.1%}", flush=True)
        exact, fast = found.values()
        same = (exact.logits.argmax(dim=1) == fast.logits.argmax(dim=1)).float().mean()
        alike = correlation(exact.maps.saliency, fast.maps.saliency)
        print(f"Fast against exact: the same top class on {same:.1%}; {_summary(alike)}")

    def run_decoding(self) -> None:
        """Enlarged photos show one object; mosaics have a camera's detail in every pixel."""
        enlarged = []
        for path in list(self.boxes)[::13]:
            file = io.BytesIO()
            size = decoding.WIDTH, decoding.HEIGHT
            Image.open(path).convert("RGB").resize(size).save(file, "JPEG", quality=90)
            enlarged.append(file.getvalue())
        mosaics = list(decoding.large_jpegs(self.folder, 10, 90))
        for name, files in {"enlarged photos": enlarged, "mosaics": mosaics}.items():
            targets, maps = self.targets[::13][: len(files)], []
            for decode in (decoding.full, decoding.reduced):
                pixels = torch.from_numpy(np.stack([decode(file) for file in files]))
                maps.append(self.engine.explain(pixels, targets, self.bank, SPEC.block).maps)
            alike = correlation(maps[0].saliency, maps[1].saliency)
            print(f"Reduced against full decode, {len(files)} {name}: {_summary(alike)}")


def _summary(alike: Tensor) -> str:
    return (
        f"saliency correlation median {alike.median():.4f}, mean {alike.mean():.4f}, "
        f"least {alike.min():.4f}"
    )


def main() -> None:
    parts = [name.removeprefix("run_") for name in vars(Quality) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--bank", default="starter", help="for pointing and decoding")
    options = parser.parse_args()
    quality = Quality(options.data, options.bank)
    for part in options.only:
        getattr(quality, f"run_{part}")()


if __name__ == "__main__":
    main()
