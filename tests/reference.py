"""Generates `docs/reference.md` from the docstrings: `python -m tests.reference`."""

import inspect
import re
import textwrap
from collections import Counter

import tokencx
from tests.manual import ROOT
from tokencx.client import PhotoResult
from tokencx.notebook.reports import AuditReport, ComparisonReport, ConceptTestReport, RepairReport
from tokencx_core.regions import Region
from tokencx_core.regions.masks import Mask

PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """# Python reference

This page is generated from the docstrings, so `help()` shows the same text, with the types.
[Explain a model in memory](notebook.md) and [Call a server from Python](python.md) have examples.
"""


def public_members(kind):
    return [name for name in vars(kind) if name[0] != "_" and not name.startswith("model_")]


# Each public name, whether users call it, and the members to list.
LISTED = [
    (tokencx.explain, True, []),
    (tokencx.Explainer, True, public_members(tokencx.Explainer)),
    (AuditReport, False, ["write"]),
    (ComparisonReport, False, ["write"]),
    (RepairReport, False, ["write"]),
    (ConceptTestReport, False, ["write"]),
    (tokencx.Answer, False, public_members(tokencx.Answer)),
    (Region, False, []),
    (Mask, False, ["area", "box", "to_array", "polygons"]),
    (tokencx.Client, True, public_members(tokencx.Client)),
    (tokencx.AsyncClient, False, []),
    (PhotoResult, False, []),
    (tokencx.TokencxError, False, []),
]


def callables():
    """Yield each function, method and constructor that the page shows with its arguments."""
    for owner, is_called, members in LISTED:
        yield from [owner] * is_called
        yield from filter(callable, (getattr(owner, name) for name in members))


def page():
    sections, first_seen = [INTRODUCTION], {}
    for owner, is_called, members in LISTED:
        name = ("tokencx." if owner.__name__ in tokencx.__all__ else "") + owner.__name__
        sections.append(_section("##", name, owner, is_called, first_seen))
        for member in members:
            title, found = f"{owner.__name__}.{member}", getattr(owner, member)
            sections.append(_section("###", title, found, callable(found), first_seen))
    return "\n".join(sections)


def _section(level, name, described, is_called, first_seen):
    """`first_seen` holds the section of each row so far. Many repeated rows become a link."""
    prose, *lists = re.split(r"\n+(Args|Attributes):\n", inspect.getdoc(described))
    parts = [f"{level} `{name}`", *([_call(name, described)] if is_called else []), prose]
    for title, text in zip(lists[::2], lists[1::2], strict=True):
        items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(text)))
        rows = ["| `{}` | {} |".format(*item.split(": ", 1)) for item in items]
        sources = Counter(first_seen.setdefault(row, name) for row in rows)
        linked = [source for source, count in sources.items() if source != name and count > 4]
        rows = [row for row in rows if first_seen[row] not in linked]
        if rows:
            heading = "argument" if title == "Args" else "attribute"
            parts.append("\n".join([f"| {heading} | description |", "|---|---|", *rows]))
        for source in linked:
            link = f"[`{source}`](#{source.replace('.', '').lower()})"
            parts.append(f"The {'other ' * bool(rows)}arguments are described under {link}.")
    return "\n\n".join(parts) + "\n"


def _call(name, function):
    """Types are left out, since their spelling depends on the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    line = f"{name}{inspect.Signature(bare)}"
    return f"```\n{textwrap.fill(line, 96, subsequent_indent='    ', break_on_hyphens=False)}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
