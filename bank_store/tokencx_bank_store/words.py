"""The words that may be suggested: ours in `words.toml`, and the lines that a user adds to it."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from tokencx_bank_store.suggestions import Kind
from tokencx_core.errors import InvalidOption
from tokencx_core.text import fold, read_own_text, tidy

MAX_WORDS, MAX_LETTERS = 1000, 100


@dataclass(frozen=True)
class Word:
    descriptions: tuple[str, ...]  # of one thing; the first is its name
    kind: Kind

    @property
    def name(self) -> str:
        return self.descriptions[0]


@dataclass(frozen=True)
class Vocabulary:
    objects: dict[Word, list[Word]]  # each with its parts
    parts_of_anything: list[Word]  # for a class that is none of them
    general: list[Word]  # what a photo of any class may show

    def describe(self, text: str) -> tuple[str, ...]:
        """A general word has its descriptions. Alone, "a watermark" would find water."""
        bare = fold(text).removeprefix("a ").removeprefix("an ")
        named = (word for word in self.general if bare in (word.name, f"{word.name}s"))
        return next((word.descriptions for word in named), (text,))


def read_vocabulary(added: Iterable[str] = ()) -> Vocabulary:
    tables = tomllib.loads(read_own_text(Path(__file__).with_name("words.toml")))
    objects = {
        _word(thing, "other"): [_word(part, "part") for part in parts]
        for thing, parts in tables.pop("parts").items()
    }
    anything = [_word(part, "part") for part in tables.pop("anything")["words"]]
    ours = [_word(line, cast(Kind, kind)) for kind in tables for line in tables[kind]["words"]]
    by_name = {fold(word.name): word for word in ours + added_words(added)}
    return Vocabulary(objects, anything, list(by_name.values()))


def added_words(lines: Iterable[str]) -> list[Word]:
    """A line reads `name`, `name | description`, or either after a kind and a colon."""
    words = [_added(line) for line in map(tidy, lines) if line and not line.startswith("#")]
    if len(words) > MAX_WORDS:
        raise InvalidOption(f"There are {len(words):,} words; give up to {MAX_WORDS:,}.")
    return words


def _word(line: str, kind: Kind) -> Word:
    return Word(tuple(filter(None, map(str.strip, line.split("|")))), kind)


def _added(line: str) -> Word:
    kind, colon, rest = line.partition(":")
    kind = fold(kind) if colon else "other"
    if kind not in get_args(Kind):
        raise InvalidOption(
            f"{line[:80]!r} starts with no kind of word; use one of {', '.join(get_args(Kind))}, "
            "or leave out the colon."
        )
    word = _word(rest if colon else line, cast(Kind, kind))
    if not word.descriptions or len(word.name) > MAX_LETTERS or not line.isprintable():
        raise InvalidOption(f"{line[:80]!r} is no name; give 1 to {MAX_LETTERS} printable letters.")
    return word
