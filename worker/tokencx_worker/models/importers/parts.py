"""Finds the network among a checkpoint's tensors, whatever wraps it or lies beside it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NoReturn

from torch import Tensor

from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_worker.engine.networks import joined, renamed

# DataParallel and torch.compile add these, around a whole model or any part of it.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|averaged", re.IGNORECASE)


class Tensors(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise lacking([name])

    def count(self, pattern: str) -> int:
        """How many modules have a number in the place of the pattern's `#`."""
        numbered = re.compile(re.escape(pattern).replace(r"\#", r"(\d+)") + r"\.")
        return 1 + max((int(m[1]) for name in self if (m := numbered.match(name))), default=-1)


def lacking(names: Sequence[str]) -> UnsupportedModel:
    return UnsupportedModel(
        f"The checkpoint lacks {listed(names)}, as timm names the network's tensors. It may hold "
        "only the part that was trained; save the whole model's state_dict(). If it is whole, "
        f"and timm made it, name the model with {option('architecture')}."
    )


def listed(names: Iterable[str], most: int = 3) -> str:
    found = list(dict.fromkeys(names))
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return ", ".join(name[:120] for name in found[:most]) + more


@dataclass
class Parts:
    """A checkpoint's tensors: those under the backbone's prefix, and the others."""

    prefix: str
    inside: Tensors  # without the prefix
    outside: dict[str, Tensor]
    notes: list[str]
    _before: dict[str, str] = field(default_factory=dict)

    def rename(self, rules: Mapping[str, str]) -> None:
        """Apply each pattern in turn to the names inside, and join what timm keeps as one."""
        before: dict[str, str] = {}
        for name in self.inside:
            if (new := renamed(name, rules)) in before:
                both = listed(map(self.saved_name, (before[new], name)))
                raise UnsupportedModel(
                    f"{both} are one layer's; leave one out with {option('ignore')}."
                )
            before[new] = name
        tensors = {new: self.inside[old] for new, old in before.items()}
        self._before = {new: self._before.get(old, old) for new, old in before.items()}
        try:
            self.inside = Tensors(joined(tensors))
        except KeyError as error:
            raise lacking(error.args) from None

    def saved_name(self, name: str) -> str:
        """What the checkpoint calls a tensor that is inside."""
        return self.prefix + self._before.get(name, name)

    def take_in(self, pattern: str) -> None:
        """Move inside the tensors whose own module has such a name, wherever it lies."""
        for name in list(self.outside):
            if found := re.search(rf"(?<![^.])({pattern})\.\w+$", name):
                self.inside[found[0]] = self.outside.pop(name)

    def discard(self, pattern: str) -> list[str]:
        """Take away the tensors whose saved names hold a match, and give those names."""
        inner = [name for name in self.inside if re.search(pattern, self.saved_name(name))]
        outer = [name for name in self.outside if re.search(pattern, name)]
        for tensors, names in (self.inside, inner), (self.outside, outer):
            for name in names:
                del tensors[name]
        return [*map(self.saved_name, inner), *outer]


def plainly_named(weights: Mapping[str, Tensor], ignore: Sequence[str]) -> dict[str, Tensor]:
    """Without wrappers in the names, and without the tensors that the user says to ignore."""
    plain = {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    if len(plain) < len(weights):  # one copy of a model is wrapped, and another is not
        plain = dict(weights)
    for given in ignore:
        part = given.strip(".") + "."
        names = [name for name in plain if f"{name}.".startswith(part)]
        names = names or [name for name in plain if f".{_WRAPPERS.sub('', part)}" in f".{name}."]
        if not names:
            tops = listed((name.partition(".")[0] for name in plain), most=8)
            raise InvalidOption(
                f"{option('ignore', given[:80])} fits no tensor; their names start {tops}."
            )
        for name in names:
            del plain[name]
    return plain


def prefixes_of(weights: Iterable[str], anchor: str) -> list[str]:
    """What stands before each name that ends in the pattern."""
    pattern = re.compile(rf"((?:.*?\.)??)(?:{anchor})")
    return list(dict.fromkeys(found[1] for name in weights if (found := pattern.fullmatch(name))))


def shared_modules(names: Sequence[str]) -> int:
    """How many of the outer modules all the names have in common."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def split(weights: Mapping[str, Tensor], prefixes: Sequence[str]) -> Parts:
    """Of a network and its moving average, the average is taken, as timm's loader does."""
    shared = shared_modules(prefixes)
    roots = {prefix: ".".join(prefix.split(".")[: shared + 1]) for prefix in prefixes}
    averaged = [prefix for prefix in prefixes if _AVERAGED.search(roots[prefix])]
    prefix, notes = (averaged or prefixes)[0], []
    if len(prefixes) > 1:
        others = [root for other, root in roots.items() if other != prefix]
        if len(averaged) != 1 or len(prefixes) > 2:
            names = [root for root in roots.values() if root and not root.endswith(".")]
            raise UnsupportedModel(
                f"The checkpoint holds {len(prefixes)} networks; leave out all but one, as with "
                f"{option('ignore', names[-1])}. They are {listed(names, most=8)}."
            )
        notes.append(
            f"The checkpoint holds two sets of weights, and the averaged one, {roots[prefix]}, is "
            f"used. For the other, give {option('ignore', roots[prefix])}."
        )
        own, other = f"{roots[prefix]}.", others[0].rstrip(".") + "." if others[0] else ""
        weights = {n: t for n, t in weights.items() if n.startswith(own) or not n.startswith(other)}
    inside = {n.removeprefix(prefix): t for n, t in weights.items() if n.startswith(prefix)}
    outside = {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}
    return Parts(prefix, Tensors(inside), outside, notes)
