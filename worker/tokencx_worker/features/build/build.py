"""A build in a home: opens the model and the photos, then activates and names the new bank."""

from typing import Any

from pydantic import ValidationError

from tokencx_bank_store import Bank, BankStore
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.datasets import Dataset, Sources, scoped
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import check_kind
from tokencx_core.roots import Roots
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.settings import Settings
from tokencx_worker.features.build.run import run
from tokencx_worker.features.name.banks import name_bank
from tokencx_worker.features.name.siglip import require_naming
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.progress import Notice, OnProgress, ignore


class BuildPlan(BuildOptions):
    folder: Sources  # several make one data set
    model: str
    name: str
    roots: Roots = None
    job: str | None = None  # recorded in the bank, so that a job knows its own work

    def __init__(self, folder: Sources, model: str, name: str, **options: Any) -> None:
        try:
            super().__init__(**options | {"folder": folder, "model": model, "name": name})
        except ValidationError as error:
            first = error.errors()[0]
            option, cure = str(first["loc"][0]), first["msg"]
            if first["type"].startswith(("greater", "less")):
                cure = f"use {BuildOptions.limits_of(option)}"
            raise InvalidOption(f"The option {option!r} is {first['input']!r}; {cure}.") from None


def build_bank(
    settings: Settings,
    plan: BuildPlan,
    on_progress: OnProgress = ignore,
    model: LoadedModel | None = None,
) -> Bank:
    """Build, verify and perhaps activate a bank. Run again, it resumes after the last class."""
    spec = model.spec if model else find_model(settings.home, plan.model)
    check_kind(spec, vars(plan))
    require_concepts(spec)
    if plan.suggest_names:
        require_naming()
    scope = plan.scope if plan.kind == "place" else "classes"
    dataset, groups = scoped(plan.folder, spec.classes, scope, plan.roots)
    model = model or load_model(settings, spec, may_be_fast=True)
    store = BankStore(settings.home)
    bank = run(
        model, dataset, plan, on_progress, groups=groups, store=store, name=plan.name, job=plan.job
    ).bank
    assert isinstance(bank, Bank)
    if plan.activate:
        store.activate(spec, plan.name)
    if plan.suggest_names:
        _name(settings, spec, bank, dataset, on_progress)
    return bank


def _name(
    settings: Settings, spec: ModelSpec, bank: Bank, dataset: Dataset, on_progress: OnProgress
) -> None:
    on_progress(Notice(f"{bank.name} is built. If its naming stops, run `tokencx banks name`."))
    paths = {entry.name: entry.path for entry in dataset.entries}
    name_bank(settings, spec, bank, find=paths.get, on_progress=on_progress)
