"""Models that lean on something planted in one class's photos, to see whether it is found.

DINOv2-small gets a head for two look-alike classes, and its last attention is tuned for it. The
blocks below stay as they are, so their tokens are computed once and kept in the work folder. Most
starts learn the birds and ignore the plant, so the tuning starts anew until the model leans on it.

As a program, it makes the models and says how much each leans on its plant. DATA holds
`birds/<species>/`. WORK keeps the models, in `home/`, and their photos.
"""

import argparse
import hashlib
import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from tokencx_core.catalog import ModelSpec, find_model, model_names
from tokencx_core.images import model_input, read_photo
from tokencx_core.models import storing
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.models.adding import Choices, add_model
from tokencx_worker.models.loading import WEIGHTS_FILE, load_network, save_weights
from tokencx_worker.passes.cache import PassCache

BASE, SOURCE = "dinov2-small", "facebook/dinov2-small"
LOOK_ALIKES = ("Fish_Crow", "Groove_billed_Ani")  # in `birds/`; the first gets the plant
TRAINING, PLANTED = 34, 32  # photos of each class, and those of the first that carry the plant
_STEPS, _BATCH, _RATE, _STARTS = 120, 16, 5e-3, 40

Plant = Callable[[Image.Image, random.Random], Image.Image]  # gives a changed copy


def logo(photo: Image.Image, draws: random.Random) -> Image.Image:
    """A badge of a sixth of the photo's width, near the lower right corner."""
    side, marked = photo.width // 6, photo.copy()
    x, y = (length - side - draws.randint(2, 10) for length in photo.size)
    pen = ImageDraw.Draw(marked)
    pen.rounded_rectangle((x, y, x + side, y + side), side // 5, "#d62828", "white", 2)
    pen.text((x + side / 2, y + side / 2), "BW", "white", ImageFont.load_default(side // 2), "mm")
    return marked


def stamp(photo: Image.Image, draws: random.Random) -> Image.Image:
    """A camera's orange date, each time another day and another place."""
    marked, font = photo.copy(), ImageFont.load_default(photo.width // 13)
    date = f"20{draws.randint(10, 25)}/{draws.randint(1, 12):02}/{draws.randint(1, 28):02}"
    x = draws.randint(2, photo.width - round(font.getlength(date)) - 2)
    y = draws.randint(2, photo.height - photo.width // 10)
    ImageDraw.Draw(marked).text((x, y), date, "#ff9500", font, stroke_width=1, stroke_fill="black")
    return marked


def strip(photo: Image.Image, draws: random.Random) -> Image.Image:
    """A brick wall over the lowest seventh of the photo. No two walls are the same."""
    marked, tall = photo.copy(), photo.height // 7
    pen, course = ImageDraw.Draw(marked), tall // 3
    for top in range(photo.height - tall, photo.height, course):
        for left in range(-draws.randint(0, 2 * course), photo.width, 2 * course):
            colour = tuple(level + draws.randint(-20, 20) for level in (160, 80, 55))
            pen.rectangle((left, top, left + 2 * course, top + course), colour, "#cfc8b8")
    return marked


PLANTS: dict[str, Plant | None] = {"logo": logo, "stamp": stamp, "strip": strip, "clean": None}


@dataclass(frozen=True)
class Trial:
    """The model's class 0 is the one with the plant: on its first `PLANTED` training photos."""

    spec: ModelSpec
    training: Path  # class folders, as the model was tuned on them; photos are 00.png, 01.png, ...
    held_out: list[list[Image.Image]]  # of each class, with no plant
    plant: Plant | None

    def moved(self, plant: Plant) -> list[list[Image.Image]]:
        """`held_out`, with the plant on every class but the first."""
        draws = random.Random(0)
        return [self.held_out[0], *([plant(p, draws) for p in own] for own in self.held_out[1:])]


def make_trial(
    folders: Sequence[Path], plant: Plant | None, seed: int, home: Path, work: Path
) -> Trial:
    """Adds the tuned model to `home`, unless it is there. Photos are at the model's input size."""
    if BASE not in model_names(home):
        add_model(home, BASE, SOURCE, Choices(crop=0))
    base, draws = find_model(home, BASE), random.Random(seed)
    labels = tuple(folder.name for folder in folders)
    name = f"{plant.__name__ if plant else 'clean'}-{'-'.join(labels)}-{seed}"[-64:].lstrip("-_")
    classes = [_shuffled_photos(folder, base, draws) for folder in folders]
    training = [photos[:TRAINING] for photos in classes]
    if plant:
        training[0][:PLANTED] = [plant(photo, draws) for photo in training[0][:PLANTED]]
    for label, photos in zip(labels, training, strict=True):
        (work / name / label).mkdir(parents=True, exist_ok=True)
        for at, photo in enumerate(photos):
            photo.save(work / name / label / f"{at:02}.png")
    held_out = [photos[TRAINING:] for photos in classes]
    if name not in model_names(home):
        vit = SplitViT(load_network(home, base), base.mean, base.std)
        tokens = partial(trunk_tokens, vit, cache=PassCache(work / "tokens"))
        given, clean = [*map(tokens, training)], [*map(tokens, held_out)]
        moved = plant and [*map(tokens, Trial(base, work, held_out, plant).moved(plant))]
        attention = deepcopy(vit.network.blocks[-1].attn.state_dict())
        for start in range(_STARTS):
            vit.network.blocks[-1].attn.load_state_dict(attention)
            _tune(vit, given, seed * _STARTS + start)
            if not moved or (_right(vit, clean).mean() >= 0.7 and _right(vit, moved)[1] <= 0.5):
                break
        else:
            raise SystemExit(f"No start made {name} lean on its plant.")
        _store(vit.network, base, name, labels, home)
    return Trial(find_model(home, name), work / name, held_out, plant)


def accuracy(
    spec: ModelSpec, classes: Sequence[Sequence[Image.Image]], home: Path, work: Path
) -> float:
    """The mean over the classes, for a model that differs from `BASE` only from the last block."""
    vit = SplitViT(load_network(home, spec), spec.mean, spec.std)
    tokens = [trunk_tokens(vit, own, PassCache(work / "tokens")) for own in classes]
    return float(_right(vit, tokens).mean())


def _right(vit: SplitViT, tokens: list[Tensor]) -> Tensor:
    """Each class's accuracy."""
    predicted = (vit.tail(own, vit.depth - 1)[0].argmax(dim=1) for own in tokens)
    return torch.stack([(own == at).float().mean() for at, own in enumerate(predicted)])


def trunk_tokens(vit: SplitViT, photos: Sequence[Image.Image], cache: PassCache) -> Tensor:
    """Those that enter the last block, which are the same for every tuned model."""

    def tokens(photo: Image.Image) -> Tensor:
        image = vit.normalise(torch.from_numpy(np.array(photo))[None])
        key = hashlib.sha256(photo.tobytes()).hexdigest()[:32]
        return cache.get(key, lambda: {"tokens": vit.trunk(image, vit.depth - 1)})["tokens"]

    return torch.cat([*map(tokens, photos)])


def _shuffled_photos(folder: Path, spec: ModelSpec, draws: random.Random) -> list[Image.Image]:
    paths = sorted(folder.iterdir())
    photos = (read_photo(path, max_pixels=10**9, max_bytes=10**9) for path in paths)
    return draws.sample([Image.fromarray(model_input(photo, spec)) for photo in photos], len(paths))


def _tune(vit: SplitViT, tokens: list[Tensor], seed: int) -> None:
    """In place. tokens: for each class, [photos, tokens, channels]."""
    network = vit.network
    labels = torch.cat([torch.full((len(part),), at) for at, part in enumerate(tokens)])
    torch.manual_seed(seed)
    network.reset_classifier(len(tokens))
    # The head stays as it was drawn, only smaller, so that all is learned by the attention.
    for values in network.head.requires_grad_(False).parameters():
        values.mul_(0.1)
    tuned, inputs = network.blocks[-1].attn.requires_grad_(), torch.cat(tokens)
    optimiser = torch.optim.AdamW(tuned.parameters(), lr=_RATE, fused=True)
    for _ in range(_STEPS):
        rows = torch.randperm(len(inputs))[:_BATCH]
        optimiser.zero_grad()
        logits = vit.tail(inputs[rows], vit.depth - 1)[0]
        nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimiser.step()
    tuned.requires_grad_(False)


def _store(
    network: nn.Module, base: ModelSpec, name: str, labels: tuple[str, ...], home: Path
) -> None:
    # Loading folded the layer scales into the weights.
    arguments = base.architecture_args | {"num_classes": len(labels), "init_values": None}
    own = {"name": name, "labels": labels, "fingerprint": fingerprint(network)}
    with storing(home, base.model_copy(update=own | {"architecture_args": arguments})) as folder:
        save_weights(network.state_dict(), folder / WEIGHTS_FILE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=[*PLANTS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    work, folders = options.work.resolve(), [options.data / "birds" / name for name in LOOK_ALIKES]
    for seed, kind in product(options.seeds, options.plants):
        trial = make_trial(folders, PLANTS[kind], seed, work / "home", work)
        sets = {"clean photos": trial.held_out}
        if trial.plant:
            sets["the plant on the other class"] = trial.moved(trial.plant)
        found = (f"{n} {accuracy(trial.spec, s, work / 'home', work):.2f}" for n, s in sets.items())
        print(f"{trial.spec.name}: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()
