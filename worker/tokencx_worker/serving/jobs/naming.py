"""The program that the build worker runs to suggest names for a bank's concepts."""

from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.settings import Settings
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.serving.jobs.child import run


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    from tokencx_worker.features.name.banks import name_bank

    spec = find_model(settings.home, record.model)
    bank = BankStore(settings.home).open(spec, record.bank)
    name_bank(settings, spec, bank, **record.options, on_progress=on_progress)


if __name__ == "__main__":
    run(work)
