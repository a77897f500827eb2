"""The program that the build worker runs for an audit."""

from collections.abc import Sequence
from pathlib import Path

from tokencx_core.datasets import Entry
from tokencx_core.errors import TooLarge
from tokencx_core.jobs.photos import write_stamps
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import folder_under
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.settings import Settings
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.serving.jobs.child import run


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    from tokencx_worker.features.audit.run import AuditPlan, run_audit

    assert record.folder
    roots, asked = settings.image_roots, dict(record.options)

    def located(option: str) -> Path | None:
        return folder_under(roots, given) if (given := asked.pop(option)) else None

    def store_paths(entries: Sequence[Entry]) -> None:
        if len(entries) > settings.max_job_images:
            raise TooLarge(
                f"A job takes up to {settings.max_job_images:,} photos; give 'per_class', or "
                "raise TOKENCX_MAX_JOB_IMAGES."
            )
        job.write_paths(str(entry.path) for entry in entries)
        write_stamps(job, (entry.path for entry in entries))

    against, boxes = located("against"), located("boxes")
    options = AuditOptions(**asked, bank=record.bank, new_bank=record.bank is None)
    photos = folder_under(roots, record.folder)
    plan = AuditPlan(photos, job.out, against, boxes, options, roots, store_paths)
    run_audit(settings, record.model, plan, on_progress)


if __name__ == "__main__":
    run(work)
