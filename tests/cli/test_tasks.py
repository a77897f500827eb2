"""A task that is only declared gets its whole command."""

from pathlib import Path

import pytest
import typer
from pydantic import Field

from tokencx.cli.tasks import GATE_FAILED, task_command
from tokencx_core.errors import InvalidOption
from tokencx_core.jobs.kinds import KINDS, TaskKind
from tokencx_core.schemas.task import TaskOptions
from tokencx_worker.serving.jobs import launch


class RaceOptions(TaskOptions):
    rival: str
    margin: float = Field(0.1, ge=0, le=1, description="The first model must win by this much.")
    fail_on: list[str] = Field([], description="Exit with 3 on this finding.")


@pytest.fixture
def race(home, monkeypatch):
    kind = TaskKind("race", RaceOptions, "Race.", photos_help="Use these.", second_model="rival")
    given, app = [], typer.Typer()
    monkeypatch.setitem(KINDS, "race", kind)
    monkeypatch.setitem(launch._LAUNCHERS, "race", lambda *arguments: given.append(arguments))

    @app.command()
    @task_command("race")
    def show(result, asked):
        return GATE_FAILED if asked.options.fail_on else None

    return lambda line: (app([*line.split(), f"--home={home}"], standalone_mode=False), given)


def test_it_takes_two_models_and_may_fail_a_gate(race):
    code, [(task, options)] = race("a b --model tiny --model vit_b16 --fail-on x --fail-on y")
    assert (code, task.model, task.photos) == (3, "tiny", [Path("a"), Path("b")])
    assert options == RaceOptions(rival="vit_b16", fail_on=["x", "y"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a --model tiny", "--model twice"),
        ("a --model tiny --model tiny --margin 2", "--margin is 2.0; use 0 to 1"),
    ],
)
def test_a_mistake_names_its_flag(race, line, words):
    with pytest.raises(InvalidOption, match=words):
        race(line)
