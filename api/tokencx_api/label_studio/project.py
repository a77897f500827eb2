"""One project's predictions: which classes to explain in a task, and under which version."""

import asyncio
import hashlib
import re
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokencx_api.label_studio.config import ImageSlot, read_config
from tokencx_api.label_studio.drawn import Drawn
from tokencx_api.label_studio.fetching import Fetcher
from tokencx_api.label_studio.filling import fill, fill_prompted
from tokencx_api.service import PreparedPhoto, Service, named_by_option
from tokencx_bank_store.job_inputs import pin
from tokencx_core import VERSION
from tokencx_core.classes import ClassList
from tokencx_core.errors import InvalidOption, MissingImage, QueueFull
from tokencx_core.exports.label_studio import Entry
from tokencx_core.regions import BYTES_PER_PIXEL, better_targets, class_label
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.options import ExplainOptions
from tokencx_core.selection import model_with_bank
from tokencx_core.text import fold


@dataclass(frozen=True)
class Project:
    service: Service
    slots: list[ImageSlot]  # each names its model and bank, so that they cannot change in mid-batch
    offered: list[frozenset[int]]  # for each slot, the classes that its labels speak of
    version: str

    @classmethod
    async def open(cls, xml: str, service: Service) -> "Project":
        """Label Studio skips tasks that hold a prediction of the current version, so the version
        follows everything that shapes a prediction: config, model, bank, concept names and saved
        concepts."""
        statuses = await service.models()

        def read() -> Project:
            slots, offered, state = [], [], [VERSION, xml]
            owner = partial(model_with_bank, statuses, has=service.store.has)
            for slot in read_config(xml, lambda name: service.spec(statuses, name).classes, owner):
                spec = service.spec(statuses, slot.options.model)
                for target in slot.options.target:
                    spec.classes.resolve(target)
                settled = pin(service.store, spec, slot.options)
                state += str(slot.options.refine), *settled.checksums.values()
                named: dict[int, dict[int, str]] = {}
                if settled.options.bank:
                    bank = service.store.open(spec, settled.options.bank)
                    named = {k: service.names.of(spec.name, bank, k) for k in bank.class_ids}
                    state.append(repr(named))
                slots.append(replace(slot, options=settled.options))
                offered.append(_offered(slot, spec.classes, named))
            first, digest = slots[0].options, hashlib.sha256(repr(state).encode()).hexdigest()
            title = " ".join(filter(None, ("tokencx", first.model, first.bank, digest[:8])))
            return cls(service, slots, offered, title)

        with named_by_option():
            return await asyncio.to_thread(read)

    def check_labels(self) -> None:
        """Raise if every prediction would be empty."""
        if not any(map(_can_be_filled, self.slots, self.offered)):
            given = [
                name for s in self.slots for each in s.labels for name in each.by_name.values()
            ]
            listed = ", ".join(repr(name[:40]) for name in list(dict.fromkeys(given))[:5])
            raise InvalidOption(
                f"None of the config's labels ({listed or 'it lists none'}) is a class or a "
                f"concept of {self.slots[0].options.model}, so every prediction would be empty. "
                'Map a label to classes with predicted_values="tench,goldfish", or choose another '
                "model with tokencx_model on the <Image>."
            )

    async def predict(
        self, task_id: int, data: dict[str, Any], context: list[Entry], fetcher: Fetcher
    ) -> Entry:
        result, scores = [], []
        for slot, offered in zip(self.slots, self.offered, strict=True):
            photo = await fetcher.fetch(_reference(data, slot.key), task_id)
            options = ExplainOptions(**dict(slot.options))
            prepared = await self.service.prepare(
                photo, options, with_preview=False, started=time.time()
            )
            del photo
            drawn = Drawn.on(slot, context)
            if requested := drawn.classes(slot):
                prepared = _aimed(prepared, requested)
            prompt = drawn.prompt(prepared.size) if options.refine == "sam" else None
            prepared = replace(prepared, task=replace(prepared.task, prompt=prompt))
            answer = await self._explain(prepared)
            is_settled = prepared.task.targets or (prompt and drawn.label)
            if not is_settled and (targets := better_targets(answer, offered)):
                answer = await self._explain(_aimed(prepared, targets))
            filling = (
                partial(fill_prompted, label=drawn.label)
                if prompt
                else partial(fill, is_requested=bool(requested))
            )
            cost = BYTES_PER_PIXEL * answer.image.width * answer.image.height
            entries = await self.service.budget.run(cost, partial(filling, slot, answer))
            result += entries
            if (probability := answer.explanations[0].probability) is not None:
                scores.append(probability if entries else 0.0)
        score = {"score": min(scores)} if scores else {}
        return {"result": result, **score, "model_version": self.version}

    async def _explain(self, prepared: PreparedPhoto) -> ExplainAnswer:
        while True:
            try:
                return (await self.service.explain(prepared)).answer
            except QueueFull:
                await asyncio.sleep(QueueFull.retry_after)


def _offered(
    slot: ImageSlot, classes: ClassList, named: dict[int, dict[int, str]]
) -> frozenset[int]:
    names = {name for labels in slot.labels for name in labels.by_name}
    numbered = {found[1] for name in names if (found := re.fullmatch(r"(.+) concept \d+", name))}
    return frozenset(
        [class_id for labels in slot.labels for class_id in labels.by_class]
        + [info.class_id for info in classes if fold(class_label(info, classes)) in numbered]
        + [class_id for class_id, given in named.items() if names & {*map(fold, given.values())}]
    )


def _can_be_filled(slot: ImageSlot, offered: frozenset[int]) -> bool:
    names = {name for labels in slot.labels for name in labels.by_name}
    return bool(
        offered
        or any(drawing.labels is None for drawing in slot.drawings)
        or (slot.drawings and slot.options.refine == "sam")  # a click brings its own label
        or names & {*map(fold, slot.options.concepts)}
        or any(re.fullmatch(r"concept \d+", name) for name in names)  # of a bank for all photos
    )


def _aimed(prepared: PreparedPhoto, targets: list[int]) -> PreparedPhoto:
    return replace(prepared, task=replace(prepared.task, targets=tuple(targets), top_k=1))


def _reference(data: dict[str, Any], key: str) -> str:
    found: Any = data
    for part in [key] if key in data else key.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    found = found or data.get("$undefined$")  # uploaded before the project had a config
    if not isinstance(found, str):
        raise MissingImage(f"The task's data has no image under {key[:80]!r}.")
    return found
