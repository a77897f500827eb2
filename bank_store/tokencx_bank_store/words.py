"""The vocabulary of suggested names: the words in `words.toml`, and those that a user adds."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast, get_args

from tokencx_bank_store.names import MAX_NAME_LENGTH
from tokencx_bank_store.suggestions import Kind
from tokencx_core.errors import InvalidOption
from tokencx_core.text import fold, read_own_text, tidy

MAX_WORDS = 1000


@dataclass(frozen=True)
class Word:
    descriptions: tuple[str, ...]  # of one thing; the first is its name
    kind: Kind

    @property
    def name(self) -> str:
        return self.descriptions[0]


@dataclass(frozen=True)
class Vocabulary:
    objects: dict[Word, list[Word]]  # each kind of object, with its parts
    general: list[Word]  # what an everyday photo of any class may show, and the added words
    added: list[Word]  # the user's
    other_domains: list[str]  # kinds of image to which none of the built-in words applies
    scenes: dict[str, str]  # for whole photos: each word, with the text that describes it

    def describe(self, text: str) -> tuple[str, ...]:
        """Return all descriptions of a general word. Alone, "a watermark" would find water."""
        word = self._general_word(text)
        return word.descriptions if word else (text,)

    def kind_of(self, name: str) -> Kind:
        """Return the kind of the built-in word that has this description, or "other"."""
        parts = (part for parts in self.objects.values() for part in parts)
        spellings = {fold(name), f"{fold(name)}s"}
        found = (word for word in (*self.general, *parts) if spellings & {*word.descriptions})
        return next((word.kind for word in found), "other")

    def names(self) -> set[str]:
        parts = (part for parts in self.objects.values() for part in parts)
        things = (text for thing in self.objects for text in thing.descriptions)
        return {word.name for word in (*self.general, *parts)} | {*things}

    def _general_word(self, text: str) -> Word | None:
        bare = fold(text).removeprefix("a ").removeprefix("an ")
        return next((word for word in self.general if bare in (word.name, f"{word.name}s")), None)


def read_vocabulary(added: Iterable[str] = ()) -> Vocabulary:
    """Return the built-in words with the user's lines, which replace words of the same name."""
    tables, theirs = _tables(), added_words(added)
    objects = {
        _word(thing, "other"): [_word(part, "part") for part in parts]
        for thing, parts in tables["parts"].items()
    }
    ours = [_word(line, kind) for kind, lines in tables["general"].items() for line in lines]
    by_name = {fold(word.name): word for word in ours + theirs}
    scenes = {name: text.format(name) for text, own in tables["scenes"].items() for name in own}
    return Vocabulary(objects, list(by_name.values()), theirs, tables["other_domains"], scenes)


def coarser_words() -> dict[str, str]:
    """Return, for each fine word such as "beak", the coarser one that is then true too: "head"."""
    return {part: whole for whole, parts in _tables()["within"].items() for part in parts}


def added_words(lines: Iterable[str]) -> list[Word]:
    """A line reads `name`, `name | description`, or either after a kind and a colon."""
    words = [_added(line) for line in map(tidy, lines) if line and not line.startswith("#")]
    if len(words) > MAX_WORDS:
        raise InvalidOption(f"There are {len(words):,} words; give up to {MAX_WORDS:,}.")
    return words


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(read_own_text(Path(__file__).with_name("words.toml")))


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
    if not word.descriptions or len(word.name) > MAX_NAME_LENGTH or not line.isprintable():
        raise InvalidOption(
            f"{line[:80]!r} is no name; give 1 to {MAX_NAME_LENGTH} printable letters."
        )
    return word
