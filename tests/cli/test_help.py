"""`--help` is the manual's reference for flags, so it must be complete and readable."""

import re

import typer

from tokencx.cli import app

_SENTENCES = re.compile(r"[A-Z]\S*( \S+){2,}\.")
_SHORTHAND = re.compile(r"^(Of|As|Only) |(^|\. )[\w-]+: |; may repeat")


def help_texts(command, name):
    yield name, command.help
    for parameter in command.params:
        yield f"{name} {parameter.opts[0]}", parameter.help
    for word, below in getattr(command, "commands", {}).items():
        yield from help_texts(below, f"{name} {word}")


def test_every_command_and_flag_is_explained_in_sentences():
    """By their shape. Whether one has a verb is for a reader to see."""
    texts = {
        name: " ".join((text or "").split())
        for name, text in help_texts(typer.main.get_command(app), "tokencx")
    }
    assert "tokencx banks build --rank" in texts
    assert not {
        name: text
        for name, text in texts.items()
        if not _SENTENCES.fullmatch(text) or _SHORTHAND.search(text)
    }
