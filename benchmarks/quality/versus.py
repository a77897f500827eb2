"""Two photos side by side: how much of the saliency for one's class lies on its own half.

DATA holds `imagenet/<synset>/` and `val/<synset>/`. Every pair gives two cases, one for each side.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.real import SPEC, pixels_of, real_vit
from tokencx_bank_store import BankStore
from tokencx_core.settings import load_settings
from tokencx_worker.engine.plain import Engine

DOGS, BIRDS = range(151, 269), [*range(7, 25), *range(80, 101), *range(127, 147)]
# A folder, and the classes to draw from. What is tuned may be tuned on the first alone.
SETS: dict[str, tuple[str, Sequence[int]]] = {
    "dog breeds of even index": ("imagenet", DOGS[1::2]),
    "dog breeds of odd index": ("imagenet", DOGS[::2]),
    "birds": ("imagenet", BIRDS),
    "the validation photos": ("val", range(1000)),
}


def pairs(folder: Path, classes: Sequence[int], count: int) -> Iterator[tuple[Tensor, list[int]]]:
    """The model's input with two photos squeezed into its halves, and their classes."""
    photos = {at: sorted((folder / SPEC.classes[at].synset).glob("*")) for at in classes}
    draws = random.Random(0)
    for _ in range(count):
        chosen = draws.sample([at for at in classes if photos[at]], 2)
        wide = torch.cat([*pixels_of([draws.choice(photos[at]) for at in chosen])], dim=1)
        squeezed = interpolate(wide.permute(2, 0, 1)[None].float(), SPEC.size, mode="area")
        yield squeezed.round().byte().permute(0, 2, 3, 1), chosen


def own_share(saliency: Tensor) -> Tensor:
    """The left class's map, then the right's: [2, patches] -> [2]."""
    halves = saliency.view(2, SPEC.grid[0], 2, -1).sum(dim=(1, 3))
    return halves.diagonal() / halves.sum(dim=1).clamp_min(1e-8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bank")
    parser.add_argument("--pairs", type=int, default=50)
    options = parser.parse_args()
    bank, engine = BankStore(load_settings().home).open(SPEC, options.bank), Engine(real_vit())
    for name, (folder, classes) in SETS.items():
        shares = []
        for pixels, chosen in pairs(options.data / folder, classes, options.pairs):
            both, other = torch.tensor([chosen]), torch.tensor(chosen[::-1])
            alone = engine.explain(pixels, both, bank, bank.block)
            versus = engine.explain(torch.cat([pixels] * 2), both.T, bank, bank.block, other)
            shares.append([own_share(found.maps.saliency).mean() for found in (alone, versus)])
        table = torch.tensor(shares)
        means, errors = table.mean(dim=0), table.std(dim=0) / len(table) ** 0.5
        print(
            f"{name}, {len(table)} pairs, bank {bank.name}: alone {means[0]:.3f} +- "
            f"{errors[0]:.3f}, with versus {means[1]:.3f} +- {errors[1]:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
