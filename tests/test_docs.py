"""The docs' links lead somewhere, and their commands are ones that the command line takes."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from tokencx.cli import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def commands(page):
    for language, block in FENCED.findall(page.read_text("utf-8")):
        for line in block.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if found := re.match(r"\s*(\w+=\S+ )*tokencx (.*)", line):
                words = shlex.split(found[2], comments=True)
                yield list(takewhile(lambda word: word not in (">", "|", "&"), words))


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_commands_parse():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 30
    for words in found:
        command, rest = typer.main.get_command(app), words
        while hasattr(command, "commands"):
            command, rest = command.commands[rest[0]], rest[1:]
        command.make_context(shlex.join(words), rest)
