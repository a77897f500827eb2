"""The program that the build worker runs for a bank's build."""

from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.serving.jobs.child import run


def work(settings: Settings, job: Job, record: JobRecord, on_progress: OnProgress) -> None:
    assert record.bank and record.folder
    store, spec = BankStore(settings.home), find_model(settings.home, record.model)
    is_built = record.bank in store.names(spec.name)
    if is_built and store.open(spec, record.bank).config.provenance.get("job") == job.id:
        if record.options["activate"]:  # a kill came between the last steps
            store.activate(spec, record.bank)
        if record.options.get("suggest_names"):
            from tokencx_worker.features.name.banks import name_bank

            name_bank(settings, spec, store.open(spec, record.bank), on_progress=on_progress)
        return

    from tokencx_worker.features.build.build import BuildPlan, build_bank

    roots = settings.image_roots
    folder = folder_under(roots, record.folder)
    options = record.options
    if "borrow" not in options and options.get("kind") != "place":  # as 0.1.0 would have built it
        options = options | {"recipe": options.get("recipe") or "parts"}
    plan = BuildPlan(folder, spec.name, record.bank, **options, roots=roots, job=job.id)
    build_bank(settings, plan, on_progress)


if __name__ == "__main__":
    run(work)
