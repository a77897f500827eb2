"""Which model and bank answer. A run pins both once, so that its photos compare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import NotReady, UnknownModel
from tokencx_core.methods import find_method
from tokencx_core.schemas.listings import BankInfo
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.settings import DEFAULT_MODELS, Settings
from tokencx_core.tasks import ModelStatus

PUBLISHED_BANK = "published"

HasBank = Callable[[str, str], bool]  # a model and a bank, by name

NO_BANK = ""  # as a task's bank: none, even if one has become active


@dataclass(frozen=True)
class Pinned:
    """A run's options, and checksums of all else that its answers depend on."""

    options: ModelOptions  # names the model, and the bank if there is one
    checksums: Mapping[str, str]  # as `named_checksums` gives them


def named_checksums(
    models: Mapping[str, str], banks: Mapping[str, str], saved: Mapping[str, str]
) -> dict[str, str]:
    """Put each checksum under the words that name its subject in a sentence, in a fixed order."""
    return (
        {f"model {name}": digest for name, digest in models.items()}
        | {f"bank {name!r}": digest for name, digest in banks.items()}
        | {f"saved concept {name!r}": saved[name] for name in sorted(saved, key=str.casefold)}
    )


def preferred_order(settings: Settings, workers: Sequence[Sequence[ModelStatus]]) -> list[str]:
    """An API's own order of models, if it was given one, and then that of its workers."""
    own = settings.models if "models" in settings.model_fields_set else ()
    places = sorted(
        (place, status.name not in DEFAULT_MODELS, status.name)
        for worker in workers
        for place, status in enumerate(worker)
    )
    return list(dict.fromkeys([*own, *(name for _, _, name in places)]))


def has_bank(banks: Sequence[BankInfo]) -> HasBank:
    """From a server's list of banks."""
    return lambda model, bank: any((info.model, info.name) == (model, bank) for info in banks)


def model_with_bank(statuses: Sequence[ModelStatus], bank: str | None, has: HasBank) -> str | None:
    """The first model that has this bank, or is about to fetch it. One that failed comes last."""

    def may_fetch(status: ModelStatus) -> bool:
        is_published = status.name in BUILT_IN and BUILT_IN[status.name].published_id is not None
        return is_published and bank == PUBLISHED_BANK and status.state == "loading"

    owners = [s for s in statuses if bank and (has(s.name, bank) or may_fetch(s))]
    return min(owners, key=lambda s: s.state == "failed").name if owners else None


def model_for_run(statuses: Sequence[ModelStatus], options: ModelOptions, has: HasBank) -> str:
    """Choose as `choose_model` does, but accept a model that still loads, since a run can wait."""
    name = options.model or model_with_bank(statuses, options.bank, has)
    chosen = _chosen(statuses, name)
    return chosen.name if chosen and chosen.state == "loading" else choose_model(statuses, name)


def choose_model(statuses: Sequence[ModelStatus], name: str | None) -> str:
    """Return the named model, or the preferred one. Raise with the cause unless it is ready."""
    chosen = _chosen(statuses, name)
    if chosen is None:
        failures = [_failure(status) for status in statuses]
        raise NotReady(" ".join(failures) or "No worker is running; start one.")
    if chosen.state == "loading":
        raise NotReady(f"Still loading {chosen.name}; try again in a few seconds.")
    if chosen.state == "failed":
        raise NotReady(_failure(chosen))
    return chosen.name


def _chosen(statuses: Sequence[ModelStatus], name: str | None) -> ModelStatus | None:
    """No model answers in another's place, unless that is a default one that failed to load."""
    if name is None:
        usable = (s for s in statuses if s.state != "failed" or s.name not in DEFAULT_MODELS)
        return next(usable, None)
    chosen = next((status for status in statuses if status.name == name), None)
    if statuses and chosen is None:
        served = ", ".join(status.name for status in statuses)
        raise UnknownModel(f"The model {name[:80]!r} is not served here; use {served}.")
    return chosen


def _failure(status: ModelStatus) -> str:
    return f"{status.name} could not be loaded: {status.reason}"


def requests_at_once(options: ModelOptions) -> int:
    """For a run of many photos. Slow ones go singly, or each would use up the next one's time."""
    passes = find_method(options.method).passes * (len(options.target) or options.top_k)
    has_extras = options.interventions or options.contributions or options.refine == "sam"
    return 1 if passes > 4 or has_extras else 8
