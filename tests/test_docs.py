"""The manual's links lead somewhere, and its commands and settings exist."""

import re
import shlex
from itertools import takewhile

import pytest
import typer

from benchmarks import results_page
from tests.manual import PAGES, ROOT, blocks, prose
from tokencx.cli import app
from tokencx_api.label_studio.settings import LabelStudioSettings
from tokencx_core.settings import Settings

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def commands(page):
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.match(r"\s*(\w+=\S+ )*tokencx (.*)", line):
                words = shlex.split(found[2], comments=True)
                yield list(takewhile(lambda word: word not in (">", "|", "&"), words))


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= linked


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_results_are_the_stored_figures():
    assert results_page.PAGE.read_text("utf-8") == results_page.page(), "run `make results`"


@pytest.mark.slow
def test_commands_parse():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 30
    for words in found:
        command, rest = typer.main.get_command(app), words
        while hasattr(command, "commands"):
            command, rest = command.commands[rest[0]], rest[1:]
        command.make_context(shlex.join(words), rest)


@pytest.mark.parametrize(
    ("kind", "page"), [(Settings, "deployment.md"), (LabelStudioSettings, "labeling-tools.md")]
)
def test_the_tables_of_settings_are_complete(kind, page):
    """No `--help` lists them."""
    prefix = kind.model_config["env_prefix"]
    rows = re.search(rf"^\| `{prefix}` .*\n((?:\|.*\n)+)", prose(ROOT / "docs" / page), re.M)[1]
    listed = re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in rows.splitlines()))
    assert sorted(listed) == sorted(name.upper() for name in kind.model_fields)
