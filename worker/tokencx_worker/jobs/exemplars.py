"""The program that the build worker runs to make another job's photos a bank's exemplars."""

from tokencx_core.jobs import Job, JobRecord, Jobs
from tokencx_core.settings import Settings
from tokencx_worker.building.from_results import index_results
from tokencx_worker.jobs.child import run
from tokencx_worker.photos.progress import OnProgress


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    index_results(settings, Jobs(settings.home).get(record.options["job"]), on_progress)


if __name__ == "__main__":
    run(work)
