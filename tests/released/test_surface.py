"""A program that was written against 0.1.0 keeps working. Anything may be added.

When one of these tests fails, mend the code: the files in `0.1.0/` never change.
"""

import json
import tomllib
from pathlib import Path

import httpx
import pytest

import tokencx
from tests.released import surface

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).parent / "0.1.0" / "surface"
# The one default that was changed on purpose. A home that 0.1.0 used keeps the earlier order, which
# tests/api/test_default_model.py holds.
MODELS = "models=('vit_b16', 'deit_b16_distilled')"
MODELS_NOW = "models=('vit_b16_orig', 'vit_b16', 'deit_b16_distilled')"


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text("utf-8").replace(MODELS, MODELS_NOW))


def lost_inputs(old, new):
    """Each way in which a call that fitted the table `old` would now fail or mean another thing."""
    for place, was in old.items():
        if (now := new.get(place)) is None:
            yield f"{place} is gone"
            continue
        if now.get("required") and not was.get("required"):
            yield f"{place} is now required"
        if (was.get("words"), now.get("words")) == (1, -1):  # any number, and so still one
            now = now | {"words": 1}
        for key in ("default", "switch", "words", "repeats"):
            if key in was and was[key] != now.get(key):
                yield f"{place} had the {key} {was[key]}, and has {now.get(key)}"
        if now.get("switch") and not was.get("switch"):
            yield f"{place} no longer takes a value"
        for key in ("types", "values"):
            if now.get(key) and (not was.get(key) or set(was[key]) - set(now[key])):
                yield f"{place} now takes only the {key} {now[key]}"
        for key, wider in surface.LIMITS.items():
            if key in was and key in now and wider(was[key], now[key]) != now[key]:
                yield f"{place} had the {key} {was[key]}, and has {now[key]}"
    for place in new.keys() - old.keys():
        parent = place.rpartition(".")[0]
        is_new_body = place.endswith(" ") and any(other.endswith(" ") for other in old)
        if new[place].get("required") and (not parent or parent in old) and not is_new_body:
            yield f"{place} is new and required"


def lost_outputs(old, new):
    for place, was in old.items():
        if (now := new.get(place)) is None:
            yield f"{place} is gone"
        elif was.get("required") and not now.get("required"):
            yield f"{place} may now be absent"
        elif was["types"] and now["types"] != was["types"]:
            yield f"{place} was {was['types']}, and is {now['types']}"
        elif "values" in now and (gone := set(was.get("values", ())) - set(now["values"])):
            yield f"{place} is never {gone}"


def lost_of_name(place, was, now):
    if gone := set(was.get("values", ())) - set(now.get("values", ())):
        yield f"{place} lacks {gone}"
    if was.get("awaited") != now.get("awaited"):
        yield f"{place} changed between def and async def"
    if "arguments" in was and not accepts(was["arguments"], now.get("arguments")):
        yield f"{place} took {was['arguments']}, and takes {now.get('arguments')}"
    for name, member in was.get("members", {}).items():
        if name in now.get("members", {}):
            yield from lost_of_name(f"{place}.{name}", member, now["members"][name])
        else:
            yield f"{place}.{name} is gone"


def accepts(old, new):
    """Whether every call that fitted the arguments `old` means the same under `new`."""

    def parsed(arguments):
        for argument in arguments:
            kind, _, rest = argument.partition(" ")
            name, equals, default = rest.partition("=")
            yield name or kind, (kind, default if equals else None)

    def by_position(arguments):
        return [name for name, (kind, _) in arguments.items() if kind in ("position", "either")]

    if new is None:
        return False
    old, new = dict(parsed(old)), dict(parsed(new))
    for name, (kind, default) in old.items():
        if name not in new or new[name][0] not in (kind, "either"):
            return False
        if default is not None and (new[name][1] is None or default not in ("", new[name][1])):
            return False
    added = [new[name] for name in new.keys() - old.keys() - {"positions", "keywords"}]
    keeps_order = by_position(new)[: len(by_position(old))] == by_position(old)
    return keeps_order and all(default is not None for _, default in added)


def test_every_route_takes_and_gives_what_it_did():
    now, faults = surface.routes(), []
    for route, was in released("routes").items():
        assert route in now
        lost = [*lost_inputs(was["takes"], now[route]["takes"])]
        lost += lost_outputs(was["gives"], now[route]["gives"])
        faults += [f"{route}: {fault}" for fault in lost]
    assert not faults


def test_every_command_takes_the_arguments_and_flags_that_it_did():
    now, faults = surface.commands(), []
    for command, was in released("commands").items():
        assert command in now
        faults += [f"{command}: {fault}" for fault in lost_inputs(was, now[command])]
    assert not faults


def test_every_setting_is_still_read():
    assert not set(released("variables")) - set(surface.variables())
    assert "${TOKENCX_PHOTOS" in (ROOT / "compose.yaml").read_text("utf-8")


def test_the_client_still_reads_its_two_variables(monkeypatch):
    sent = []

    def send(_, request):
        sent.append((str(request.url), request.headers["authorization"]))
        return httpx.Response(200, json={"banks": []})

    monkeypatch.setattr(httpx.Client, "send", send)
    monkeypatch.setenv("TOKENCX_URL", "http://server.test:81")
    monkeypatch.setenv("TOKENCX_API_KEY", "secret")
    assert tokencx.Client().banks() == []
    assert sent == [("http://server.test:81/banks", "Bearer secret")]


def test_the_program_and_the_extras_keep_their_names():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert "tokencx" in project["scripts"]
    assert {"cvat", "diffusers", "fiftyone"} <= project["optional-dependencies"].keys()


@pytest.mark.parametrize("module", released("names"))
def test_every_public_name_keeps_its_signature(module):
    if module.endswith("triton"):
        pytest.importorskip("triton", reason="Triton runs on Linux only")
    loaded, faults = surface.load(module), []
    for name, was in released("names")[module].items():
        if hasattr(loaded, name):
            faults += lost_of_name(name, was, surface.describe(getattr(loaded, name)))
        else:
            faults.append(f"{name} is gone")
    assert not faults


@pytest.mark.parametrize(
    ("changed", "fits"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **more: None, True),
        (lambda b=1, a=0, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_signature_may_only_grow(changed, fits):
    was = surface.describe(lambda a, b=1, *, c=2: None)
    assert (not [*lost_of_name("f", was, surface.describe(changed))]) == fits


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({"--new": {}}, True),
        ({"--k": {"default": "1", "maximum": 9, "values": ["1", "2", "3"]}}, True),
        ({"--new": {"required": True}}, False),
        ({"--k": None}, False),
        ({"--k": {"default": "2"}}, False),
        ({"--k": {"default": "1", "maximum": 4}}, False),
        ({"--k": {"default": "1", "values": ["1"]}}, False),
    ],
)
def test_an_option_may_only_widen(change, fits):
    was = {"--k": {"default": "1", "maximum": 5, "values": ["1", "2"]}}
    assert (not [*lost_inputs(was, was | change)]) == fits
