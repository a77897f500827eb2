"""The commands, flags, routes and settings that the manual of b7611d0 shows still exist."""

import json

import typer

from tests.released.examples import Examples
from tokencx.cli import app
from tokencx_api.label_studio.settings import LabelStudioSettings
from tokencx_api.openapi import document
from tokencx_core.settings import Settings

SHOWN = json.loads((Examples("b7611d0").folder / "documented.json").read_bytes())


def test_every_command_takes_its_flags():
    root, lost = typer.main.get_command(app), []
    for line, flags in SHOWN["commands"].items():
        command = root
        for word in line.split()[1:]:
            command = command.get_command(None, word)
            assert command, line
        taken = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        lost += [f"{line} {flag}" for flag in flags.split() if flag not in taken]
    assert not lost


def test_every_route_takes_its_query_options():
    paths, lost = json.loads(document())["paths"], []
    for route, options in SHOWN["routes"].items():
        method, path = route.split()
        taken = {each["name"] for each in paths[path][method.lower()].get("parameters", ())}
        lost += [f"{route}?{name}" for name in options.split() if name not in taken]
    assert not lost


def test_every_setting_is_read():
    read = {
        f"{kind.model_config['env_prefix']}{field}".upper()
        for kind in (Settings, LabelStudioSettings)
        for field in kind.model_fields
    }
    assert not set(SHOWN["settings"]) - read
