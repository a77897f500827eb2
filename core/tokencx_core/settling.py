"""Which model and bank answer. A run of many photos settles them once, so that it compares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokencx_core.errors import NotReady, UnknownModel
from tokencx_core.schemas import ModelOptions
from tokencx_core.tasks import ModelStatus


@dataclass(frozen=True)
class Settled:
    """A run's options, and checksums of all else that its answers depend on."""

    options: ModelOptions  # names the model, and the bank if there is one
    model_digest: str | None
    bank_sha256: str | None
    saved_sha256: Mapping[str, str]  # of the saved concepts that the options name

    @property
    def checksums(self) -> tuple[str | None, ...]:
        saved = (self.saved_sha256[name] for name in sorted(self.saved_sha256, key=str.casefold))
        return self.model_digest, self.bank_sha256, *saved


def choose_model(statuses: Sequence[ModelStatus], name: str | None) -> str:
    """The named model if it is ready, and never another; with no name, the first that is ready."""
    candidates = [status for status in statuses if name in (None, status.name)]
    if name is not None and statuses and not candidates:
        served = ", ".join(status.name for status in statuses)
        raise UnknownModel(f"The model {name[:80]!r} is not served here; use {served}.")
    for status in candidates:
        if status.state == "ready":
            return status.name
    if loading := [status.name for status in candidates if status.state == "loading"]:
        raise NotReady(f"Still loading {' and '.join(loading)}; try again in a few seconds.")
    failures = [f"{status.name} could not be loaded: {status.reason}" for status in candidates]
    raise NotReady(" ".join(failures) or "No worker is running; start one.")
