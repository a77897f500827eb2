"""The program that the build worker runs for a concept test."""

from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.serving.jobs.child import run


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    from tokencx_worker.features.concept_test.report import write_report
    from tokencx_worker.features.concept_test.run import ConceptTestPlan, run_test

    assert record.folder
    roots, asked = settings.image_roots, record.options
    plan = ConceptTestPlan(
        record.model,
        asked["target"],
        folder_under(roots, record.folder),
        {name: folder_under(roots, folder) for name, folder in asked["concepts"].items()},
        folder_under(roots, asked["random"]),
        asked["save"],
        asked["seed"],
        roots,
        asked.get("bank_concepts", ()),
        record.bank,
    )
    write_report(run_test(settings, plan, on_progress), job.out)


if __name__ == "__main__":
    run(work)
