"""Exemplars for a bank from a job's results, which hold each concept's score and best patch."""

import json
from collections import defaultdict

from tokencx_bank_store import Bank, BankStore
from tokencx_core.catalog import find_model
from tokencx_core.datasets import Entry, StoredImage
from tokencx_core.errors import InvalidOption
from tokencx_core.jobs.photos import has_changed, photo_file, photo_roots, read_stamps
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import Roots, folder_under
from tokencx_core.settings import Settings
from tokencx_worker.features.build.exemplars import Strongest
from tokencx_worker.passes.progress import OnProgress, Skipped, Steps
from tokencx_worker.passes.reading import PhotoReader


def index_results(settings: Settings, job: Job, on_progress: OnProgress) -> None:
    """Add the best patches of each class that the job shows to the indexed exemplars."""
    record = job.read()
    spec, store = find_model(settings.home, record.model), BankStore(settings.home)
    bank, roots = store.open(spec, record.bank), photo_roots(job, record, settings)
    if record.folder is not None:
        folder_under(roots, record.folder)
    strongest = _by_class(job, record, bank, roots, on_progress)
    if not strongest:
        raise InvalidOption(
            f"The job has no photo of a class of the bank {bank.name!r}, or none that is still as "
            "it was; run a job on other photos."
        )
    crops, steps = store.crops(bank, "index"), Steps(on_progress, len(strongest), "classes")
    for class_id, best in strongest.items():
        crops.add(class_id, best.shots(PhotoReader.of(settings), spec, on_progress), spec)
        steps.advance()


def _by_class(
    job: Job, record: JobRecord, bank: Bank, roots: Roots, on_progress: OnProgress
) -> dict[int, Strongest]:
    strongest: dict[int, Strongest] = defaultdict(Strongest)
    for line, path, stamp in zip(job.results(record), job.paths(), read_stamps(job), strict=False):
        result = json.loads(line)
        if "error" in result:
            continue
        # A photo is no example of its runner-up.
        explanation = max(result["explanations"], key=lambda each: each["probability"] or 0)
        if explanation["bank"] is None:
            continue
        if explanation["bank"]["sha256"] != bank.sha256:
            raise InvalidOption(
                f"The bank {bank.name!r} was built anew after this job ran; run the job again."
            )
        file = photo_file(job, record, result["index"], path)
        if has_changed(record, file, stamp):
            on_progress(Skipped(file, "The file has changed or gone since the job ran."))
            continue
        size = result["image"]["width"], result["image"]["height"]
        photo = Entry(StoredImage(file, roots), result["path"]), size
        for concept in explanation["concepts"]:
            peak = concept["score"], concept["peak"]["patch_id"]
            strongest[explanation["class_id"]].add_peak(photo, concept["id"], *peak)
    return strongest
