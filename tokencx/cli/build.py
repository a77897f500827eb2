"""`tokencx banks build` and `index`: the commands that run a model over a folder."""

from typing import TYPE_CHECKING

import typer

from tokencx.cli.banks import coverage
from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import say

if TYPE_CHECKING:
    from tokencx_bank_store import Bank
    from tokencx_worker.features.build.index import Indexed

_ENOUGH_FOR_PLACE = 50


@task_command("build")
def build(bank: "Bank", asked: Asked) -> None:
    """Build a bank from photos. Run it again to resume after an interruption."""
    typer.echo(f"Built {bank.name} for {asked.model}: {coverage(bank)} at rank {bank.rank}.")
    if bank.kind == "place":
        fewest = min(bank.diagnostics(class_id)["photos"] for class_id in bank.class_ids)
        if fewest < _ENOUGH_FOR_PLACE:
            say(f"Only {fewest} photos went into a basis; PLACE wants {_ENOUGH_FOR_PLACE} or more.")
    if not asked.options.activate:
        say(f"To use it: tokencx banks activate {bank.name} --model {asked.model}")


@task_command("index")
def index(done: "Indexed", asked: Asked) -> None:
    """Find each concept's best patches in your own photos, and keep their crops."""
    classes = f" Classes: {done.classes}." if done.classes else ""
    typer.echo(f"Indexed {asked.model}/{done.bank}. Photos: {done.photos}.{classes}")
    if done.outside:
        say(f"Left out, because the bank lacks their class: {done.outside}.")
