"""One count of progress over all the stages of an audit, whose sizes are only known on the way."""

from dataclasses import dataclass, replace
from itertools import pairwise

from tokencx_worker.passes.progress import Event, OnProgress, Progress

_STEPS = 100


@dataclass(frozen=True)
class Stage:
    on_progress: OnProgress
    label: str = ""
    start: float = 0  # as shares of the whole
    end: float = 1

    @classmethod
    def whole(cls, on_progress: OnProgress) -> "Stage":
        """Return the stage of a whole task. Its count stands still while a step is repeated."""
        most = 0

        def report(event: Event) -> None:
            nonlocal most
            if isinstance(event, Progress):
                event = replace(event, done=(most := max(most, event.done)))
            on_progress(event)

        return cls(report)

    def called(self, label: str) -> "Stage":
        return replace(self, label=label)

    def split(self, *weights: float) -> list["Stage"]:
        ends = [self._at(sum(weights[:at]) / sum(weights)) for at in range(len(weights) + 1)]
        return [replace(self, start=a, end=b) for a, b in pairwise(ends)]

    def reach(self, share: float) -> None:
        """Report that this share of the stage is done."""
        done = round(_STEPS * self._at(share))
        self.on_progress(Progress(self.label, done, _STEPS, "steps"))

    def relay(self, event: Event) -> None:
        """For work that has a count of its own."""
        if isinstance(event, Progress):
            self.reach(event.done / event.total)
        else:
            self.on_progress(event)

    def _at(self, share: float) -> float:
        return self.start + share * (self.end - self.start)
