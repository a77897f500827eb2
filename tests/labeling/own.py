"""A user's own model, which crops, and a worker that finds planted marks in what it is sent."""

from datetime import UTC, datetime

import numpy as np
from PIL import Image

from tests.api.support import encode
from tests.labeling.support import KnownQueue, overlap
from tokencx_bank_store import BankConfig, BankStore
from tokencx_bank_store.saved import SavedConcept, SavedConcepts, SavedInfo
from tokencx_core.catalog import Crop, ModelSpec, find_model, model_folder
from tokencx_core.tasks import BankRef, Concepts, Explained, ModelStatus, Outcome, SavedConceptMap

FIRST = '=<b>crack</b>, "deep" & ö'
LABELS = (FIRST, "twin", "twin", "2020", "a-b", "a_b", "", "1")
SAVED = "<i>green</i> dot"
OWN = ModelSpec(
    name="own",
    architecture="vit_tiny_patch16_224",
    labels=LABELS,
    input_size=64,
    input_width=96,
    crop=Crop(resize=(80, 120), keep_proportions=True),
    patch_size=8,
    channels=4,
    block=2,
)
BARE = OWN.model_copy(update={"name": "bare", "labels": ()})

# By hand: 600 x 240 shrinks threefold to 200 x 80, and the middle 96 x 64 is cut from that.
SIZE, VIEW = (600, 240), (156, 24, 444, 216)
RED, GREEN, UNSEEN = (372, 48, 420, 96), (204, 120, 252, 168), (20, 100, 120, 200)


def marked(strength=1.0):
    """Red and green marks in the view, and a larger red one outside it."""
    photo = Image.new("RGB", SIZE, (90, 90, 90))
    photo.paste((255, 0, 0), RED)
    photo.paste((255, 0, 0), UNSEEN)
    photo.paste((0, round(255 * strength), 0), GREEN)
    return photo


def turned():
    """The marked photo as a camera on its side saves it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(marked().transpose(Image.Transpose.ROTATE_90), exif=exif)


def covers(pixels, box):
    """A single cell, cut at half its height, fills 0.61 of its square at best."""
    return overlap(np.asarray(pixels, bool), pixels_of(box)) > 0.55


def pixels_of(box):
    pixels = np.zeros(SIZE[::-1], bool)
    pixels[box[1] : box[3], box[0] : box[2]] = True
    return pixels


def install(home, spec):
    folder = model_folder(home, spec.name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.json").write_text(spec.model_dump_json())


def save_concept(home, model, name=SAVED, bias=0):
    facts = {"examples": 20, "auc": 1, "target": "x", "significant": True, "verdict": "It is used."}
    info = SavedInfo(
        name=name, fingerprint="0", layers=["a"], bias=bias, saved_at=datetime.now(UTC), **facts
    )
    SavedConcepts(home).save(model, SavedConcept(info, {"a": np.ones(4, np.float32)}))


def furnish(home):
    """`own` has the active bank `classes` and the bank `all`; `bare` has `all` alone."""
    banks = BankStore(home)
    for spec, name in ((BARE, "all"), (OWN, "all"), (OWN, "classes")):
        install(home, spec)
        for_all = name == "all"
        kind = {"kind": "place", "format_version": 2, "recipe": "gram"} if for_all else {}
        config = BankConfig(model=spec.name, rank=100 if for_all else 2, block=2, **kind)
        with banks.draft(spec, name, config) as draft:
            for class_id in [-1] if for_all else range(len(LABELS)):
                basis = np.random.default_rng(0).random(config.basis_shape(spec.channels))
                draft.add_class(class_id, basis, (), {})
            draft.finish()
        banks.activate(spec, name)
        save_concept(home, spec.name)


def _amount(pixels, channel, cell):
    """How far one colour exceeds the others, in each cell."""
    rest = np.delete(pixels, channel, axis=2).max(axis=2)
    excess = (pixels[..., channel].astype(np.float32) - rest).clip(0) / 255
    return excess.reshape(64 // cell, cell, 96 // cell, cell).mean(axis=(1, 3))


class MarkQueue(KnownQueue):
    """The red mark is the object and the strongest concept: 1 of a class, or 42 of a bank for
    all, which also has 20 ever weaker ones. The saved concept is the green mark, and its score
    falls as its peak rises, so that the two cannot be mixed up."""

    def __init__(self, home):
        super().__init__(home)
        self.restart()

    def restart(self):
        self.loaded = {name: find_model(self.home, name) for name in ("own", "bare")}

    async def models(self):
        return [ModelStatus(n, "ready", "cpu", digest=s.digest) for n, s in self.loaded.items()]

    def spec_of(self, model):
        return self.loaded[model]

    async def explain(self, task):
        self.asked.append(task)
        spec = self.loaded[task.model]
        assert task.digest == spec.digest
        red, green = _amount(task.pixels, 0, 8), _amount(task.pixels, 1, 16)
        red /= red.max()
        bank = BankStore(self.home).open(spec, task.bank)
        scores, maps = np.zeros(bank.rank, np.float32), np.zeros((bank.rank, 8, 12), np.float32)
        for k in range(20 if bank.for_all else 0):
            scores[k], maps[k].flat[-1 - k] = 4 / (k + 2), 1
        at = 42 if bank.for_all else 1
        scores[at], maps[at] = 5, red
        used = BankRef(bank.name, bank.sha256, bank.rank, bank.block)
        found = Concepts(scores, scores / scores.sum(), maps, 0.5, used)
        likely = {0: 0.7, 1: 0.3} if spec.has_head else {}
        explained = [Explained(-1, None, None, red, found)]
        if not bank.for_all:
            targets = task.targets or [0]
            explained = [Explained(k, likely.get(k, 0), 9, red, found) for k in targets]
        names = [SavedConcepts(self.home).get(spec.name, name).info.name for name in task.concepts]
        named = tuple(SavedConceptMap(name, float(1 - green.max() / 1.5), green) for name in names)
        return Outcome(tuple(likely.items()), tuple(explained), (), 1, 1, named)
