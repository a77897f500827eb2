"""The program that the build worker runs to make another job's photos a bank's exemplars."""

from tokencx_core.jobs.store import Job, JobRecord, Jobs
from tokencx_core.settings import Settings
from tokencx_worker.features.build.from_results import index_results
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.serving.jobs.child import run


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    index_results(settings, Jobs(settings.home).get(record.options["job"]), on_progress)


if __name__ == "__main__":
    run(work)
