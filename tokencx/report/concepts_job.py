"""The program that the build worker runs for a concept test."""

from typing import TYPE_CHECKING

from tokencx_core.jobs import Job, Record
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings
from tokencx_worker.building.job import run

if TYPE_CHECKING:
    from tokencx_worker.building.reading import Report


def work(settings: Settings, job: Job, record: Record, report: "Report") -> None:
    from tokencx.report.concepts import write_report
    from tokencx_worker.concept_tests.run import Plan, run_test

    assert record.folder
    roots, asked = settings.image_roots, record.options
    plan = Plan(
        record.model,
        asked["target"],
        folder_under(roots, record.folder),
        {name: folder_under(roots, folder) for name, folder in asked["concepts"].items()},
        folder_under(roots, asked["random"]),
        asked["save"],
        asked["seed"],
        roots,
    )
    write_report(run_test(settings, plan, report), job.out)


if __name__ == "__main__":
    run(work)
