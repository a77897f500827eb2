"""The program that the build worker runs for a repair."""

from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import folder_under
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.settings import Settings
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.serving.jobs.child import run


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    from tokencx_worker.features.repair.files import write_report
    from tokencx_worker.features.repair.run import RepairPlan, run_repair

    assert record.folder
    roots, options = settings.image_roots, RepairOptions(**record.options, bank=record.bank)
    plan = RepairPlan(folder_under(roots, record.folder), record.model, options, roots)
    repaired = run_repair(settings, plan, on_progress)
    write_report(repaired.report, repaired.training, job.out)


if __name__ == "__main__":
    run(work)
