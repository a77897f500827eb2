"""Exemplars for a bank from a job's results, which hold each concept's score and best patch."""

import hashlib
import json
from collections import Counter, defaultdict
from pathlib import Path

from tokencx_bank_store import Bank, BankStore, Exemplar
from tokencx_bank_store.crops import Crops
from tokencx_core import images
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption
from tokencx_core.jobs.photos import has_changed, photo_file, photo_roots, read_stamps
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings
from tokencx_worker.features.build.exemplars import EXEMPLARS, Strongest
from tokencx_worker.passes.progress import OnProgress, Skipped, Steps
from tokencx_worker.passes.reading import Sample, load_photo


def index_results(settings: Settings, job: Job, on_progress: OnProgress) -> None:
    """Store the best patches of each class that the job shows. Other classes keep theirs."""
    record = job.read()
    spec, store = find_model(settings.home, record.model), BankStore(settings.home)
    bank, roots = store.open(spec, record.bank), photo_roots(job, record, settings)
    if record.folder is not None:
        folder_under(roots, record.folder)
    strongest = _by_class(job, record, bank, on_progress)
    if not strongest:
        raise InvalidOption(
            f"The job has no photo of a class of the bank {bank.name!r}, or none that is still as "
            "it was; run a job on other photos."
        )
    crops, steps = store.crops(bank, "index"), Steps(on_progress, len(strongest), "classes")
    earlier: dict[Path, bytes] = {}

    def read(path: Path, side: int) -> images.Photo:
        if path in earlier:
            return images.decode(earlier[path], max_pixels=settings.max_pixels)
        return load_photo(settings, path, side, roots)

    for class_id, best in strongest.items():
        earlier = _fill_up(best, crops, class_id)
        crops.write(class_id, best.shots(read), spec)
        steps.advance()


def _by_class(
    job: Job, record: JobRecord, bank: Bank, on_progress: OnProgress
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
        sample = Sample(file, result["path"], result["image"]["width"], result["image"]["height"])
        for concept in explanation["concepts"]:
            peak = concept["score"], concept["peak"]["patch_id"]
            strongest[explanation["class_id"]].add_peak(sample, concept["id"], *peak)
    return strongest


def _fill_up(best: Strongest, crops: Crops, class_id: int) -> dict[Path, bytes]:
    """Give the free places to earlier exemplars, so that one stray photo does not oust ten.

    Returns their stored photos, under the made-up paths by which `best` knows them.
    """
    found, photos = best.exemplars(), {}
    taken, known = Counter(exemplar.concept for exemplar in found), set(map(_identity, found))
    for old in crops.exemplars(class_id):
        if taken[old.concept] >= EXEMPLARS or _identity(old) in known:
            continue
        data = crops.picture(class_id, old.concept, old.rank, "photo")
        if data and old.width and old.height:
            path = crops.folder / hashlib.sha256(data).hexdigest()
            sample = Sample(path, old.rel_path, old.width, old.height)
            best.add_peak(sample, old.concept, old.activation, old.patch_id)
            photos[path] = data
            taken[old.concept] += 1
    return photos


def _identity(exemplar: Exemplar) -> tuple[object, ...]:
    """Equal for one photo, whether it came in a folder or as an upload."""
    return exemplar.concept, exemplar.image_id, exemplar.width, exemplar.height, exemplar.patch_id
