"""The table of long tasks. A task's command, route, job and client call follow from its entry.

To add a task, write its options in `tokencx_core.schemas`, add an entry here, and add a function of
the same name to `tokencx_worker.serving.jobs.launch`. A task with a route is also a `Kind` of job.
"""

from dataclasses import dataclass
from typing import Literal

from tokencx_core.errors import InvalidOption, option
from tokencx_core.schemas.audit import AUDIT_FILE, PICTURES, TABLE_FILE, AuditOptions
from tokencx_core.schemas.build import ExemplarsOptions, IndexOptions, StoredBuildOptions
from tokencx_core.schemas.compare import COMPARE_FILE, CompareOptions
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_core.schemas.naming import NamingOptions
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.schemas.task import TaskOptions

REPORT_FILE, RESULTS_FILE = "report.html", "results.json"


@dataclass(frozen=True)
class TaskKind:
    """One long task.

    Attributes:
        name: The kind of its job, and the name of the worker's function that runs it.
        options: Its options.
        summary: What it does. This describes its route and its client call.
        model_help: The help text of `--model`.
        photos_help: The help text of its photos, or None if it takes none.
        photos_field: The name of the photos in the route's body. Any name but `folder` is also a
            flag, which replaces the command's argument.
        route: Where a server accepts it as a job, or None if it has no route of this form.
        files: What it writes into its output folder. The first file is its result as JSON.
        needs_out: Whether the command requires `--out`.
        needs_admin: Whether its job needs an admin key.
        creates: What the option `name` names. Two unfinished jobs cannot share that name.
        second_model: The option that names another model. The command takes `--model` twice.
    """

    name: str
    options: type[TaskOptions]
    summary: str
    model_help: str = "Use the model of this name."
    photos_help: str | None = None
    photos_field: str = "folder"
    route: str | None = None
    files: tuple[str, ...] = ()
    needs_out: bool = True
    needs_admin: bool = True
    creates: Literal["bank", "model"] | None = None
    second_model: str | None = None

    @property
    def bank_field(self) -> str:
        """The option that a job's record holds as its `bank`."""
        return "name" if self.creates == "bank" else "bank"

    def models(self, model: str, options: TaskOptions) -> list[str]:
        """Return the names of the models that the task reads."""
        if self.creates == "model" and dict(options)["name"] == model:
            raise InvalidOption(
                f"{model} is the model to start from, and stays as it is; give the new model "
                f"another {option('name')}."
            )
        return [model, *([dict(options)[self.second_model]] if self.second_model else [])]


_KINDS = (
    TaskKind(
        "audit",
        AuditOptions,
        "Find a model's errors and shortcuts.",
        model_help="Audit this model.",
        photos_help="Audit these photos, best in class folders or with a table of labels.",
        route="/audits/{model}",
        files=(AUDIT_FILE, REPORT_FILE, TABLE_FILE, PICTURES),
        needs_admin=False,
    ),
    TaskKind(
        "compare",
        CompareOptions,
        "Compare a candidate's accuracy and shortcuts with those of this model, the baseline.",
        model_help="Give this twice: first the baseline, then the candidate to replace it.",
        photos_help="Compare the models on these held-out photos, best in class folders or with a "
        "table of labels.",
        route="/comparisons/{model}",
        files=(COMPARE_FILE, REPORT_FILE, TABLE_FILE),
        needs_admin=False,
        second_model="candidate",
    ),
    TaskKind(
        "repair",
        RepairOptions,
        "Add a copy of the model that relies less on a shortcut, and judge it on real photos.",
        model_help="Start from this model, which stays as it is.",
        photos_help="Learn from these photos, in class folders or with a table of labels. Give "
        "as many of the model's classes as you can. A test split is only used to judge.",
        route="/repairs/{model}",
        files=(RESULTS_FILE, REPORT_FILE),
        needs_out=False,
        creates="model",
    ),
    TaskKind(
        "build",
        StoredBuildOptions,
        "Build a bank from photos.",
        model_help="Build the bank for this model.",
        photos_help="Learn from these photos, in class folders or with a table of labels. PLACE "
        "needs no labels.",
        route="/banks/{model}/builds",
        creates="bank",
    ),
    TaskKind(
        "concept_test",
        ConceptTestOptions,
        "Test whether a class relies on concepts.",
        photos_help="This folder holds at least 10 photos of the tested class.",
        photos_field="images",
        route="/concepts/{model}/tests",
        files=(RESULTS_FILE, REPORT_FILE),
    ),
    TaskKind(
        "naming",
        NamingOptions,
        "Suggest a name for each concept of a bank, and keep the names that people gave. The "
        "build worker needs the extra `siglip`.",
        route="/banks/{model}/suggestions",
    ),
    TaskKind("exemplars", ExemplarsOptions, "Make a job's photos the exemplars of its bank."),
    TaskKind(
        "index",
        IndexOptions,
        "Find each concept's best patches in your own photos.",
        model_help="This model's bank gets the exemplars.",
        photos_help="Search these photos, with or without labels.",
    ),
    TaskKind(
        "evaluate",
        EvaluateOptions,
        "Score explanation methods on your photos.",
        model_help="Explain this model.",
        photos_help="Use the photos in this folder, at any depth.",
        files=(
            *(RESULTS_FILE, REPORT_FILE, "results.csv", "photos.csv", "trials.csv"),
            *("run.json", "scores.jsonl"),
        ),
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}
