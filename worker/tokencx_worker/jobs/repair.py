"""The program that the build worker runs for a repair."""

from tokencx_core.jobs import Job, JobRecord
from tokencx_core.repairs import RepairOptions
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings
from tokencx_worker.jobs.child import run
from tokencx_worker.photos.progress import OnProgress


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    from tokencx_worker.auditing.repairing.files import write_report
    from tokencx_worker.auditing.repairing.run import RepairPlan, run_repair

    assert record.folder
    roots, options = settings.image_roots, RepairOptions(**record.options, bank=record.bank)
    plan = RepairPlan(folder_under(roots, record.folder), record.model, options, roots)
    repaired = run_repair(settings, plan, on_progress)
    write_report(repaired.report, repaired.training, job.out)


if __name__ == "__main__":
    run(work)
