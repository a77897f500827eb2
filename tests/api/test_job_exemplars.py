"""A job's photos after it has ended: whether they changed, and as a bank's exemplars."""

import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.api.support import assert_problem, encode, make_bank, picture, serving
from tests.deploy.cluster import job_when, submitted
from tokencx_bank_store import BankStore
from tokencx_core.errors import InvalidOption
from tokencx_core.jobs.store import Jobs
from tokencx_core.schemas.build import IndexOptions
from tokencx_worker.features.build.from_results import index_results
from tokencx_worker.passes.progress import ignore
from tokencx_worker.serving.jobs import launch


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path.resolve() / "root" / "photos"
    (folder / "tench").mkdir(parents=True)
    for seed in range(12):
        picture(seed).save(folder / "tench" / f"{seed}.png")
    return folder


@pytest.fixture
def settings(settings, home, tiny, photos):
    make_bank(home, tiny, "first")
    return settings.model_copy(update={"image_roots": (photos.parent,)})


@pytest.fixture
def client(settings):
    with serving(settings) as client:
        yield client


def ended(client, *seeds, **options):
    """A job of the folder, or of uploads."""
    files = [("image", (f"{seed}.png", encode(picture(seed)))) for seed in seeds]
    body = {"files": files} if seeds else {"json": {"folder": "photos"}}
    return job_when(client, submitted(client.post("/jobs", params=options, **body)))["id"]


def adopt(settings, id):
    index_results(settings, Jobs(settings.home).get(id), ignore)


def exemplars(client, class_id=0):
    """Each one's crop is checked against the photo that its name stands for."""
    found = client.get(f"/banks/tiny/classes/{class_id}/exemplars").json()["exemplars"]
    for each in found:
        crop = np.array(Image.open(io.BytesIO(client.get(each["crop_url"]).content)), int)
        assert np.abs(crop - picture(int(each["image_id"])).crop(each["box"])).mean() < 9
    return [(each["concept"], each["rank"], each["image_id"], each["patch_id"]) for each in found]


@pytest.mark.slow
def test_a_job_gives_the_exemplars_that_an_index_of_its_folder_gives(client, settings, photos):
    job = job_when(client, submitted(client.post(f"/jobs/{ended(client, target=0)}/exemplars")))
    assert (job["state"], job["done"], job["report_url"]) == ("finished", 1, None)
    from_job = exemplars(client)
    launch.index(launch.Launch(settings, "tiny", [photos], None, ignore), IndexOptions())
    assert from_job == exemplars(client)
    assert max(rank for _, rank, *_ in from_job) == 10


@pytest.mark.slow
def test_uploads_count_too_and_earlier_pictures_stay_where_the_job_has_too_few(client, settings):
    adopt(settings, ended(client, target=0))
    tench = exemplars(client)
    adopt(settings, ended(client, 20, 21, target=1))
    assert {name for _, _, name, _ in exemplars(client, 1)} == {"20", "21"}
    assert exemplars(client) == tench

    stray = ended(client, 30, target=0)
    adopt(settings, stray)
    mixed = exemplars(client)
    assert "30" in {name for _, _, name, _ in mixed} and len(mixed) >= len(tench)
    adopt(settings, stray)
    assert exemplars(client) == mixed


@pytest.mark.slow
@pytest.mark.parametrize("is_stamped", [True, False], ids=["stamped", "unstamped"])
def test_a_replaced_file_is_flagged_and_becomes_no_exemplar(client, settings, photos, is_stamped):
    id, replaced = ended(client, target=0), photos / "tench" / "0.png"
    picture(99).save(replaced)
    if is_stamped:
        os.utime(replaced, (1, 1))  # as when an older file is moved into its place
    else:
        (settings.home / "jobs" / id / "stamps.txt").unlink()
    flags = [client.get(f"/jobs/{id}/images/{n}").headers.get("x-photo-changed") for n in (0, 1)]
    assert flags == ["true", None]
    adopt(settings, id)
    assert "0" not in {name for _, _, name, _ in exemplars(client)}


@pytest.mark.slow
def test_a_job_that_cannot_give_exemplars_says_why(client, settings, tiny):
    def refusal(id):
        return client.post(f"/jobs/{id}/exemplars")

    assert_problem(refusal(ended(client, 1, method="rollout")), 422, "invalid_option", "concepts")
    assert_problem(refusal("0" * 32), 404, "unknown_job")
    with pytest.raises(InvalidOption, match="no photo of a class of the bank 'first'"):
        adopt(settings, ended(client, 1, target="church"))
    old = ended(client, 1, target=0)
    shutil.rmtree(BankStore(settings.home).open(tiny).folder)
    assert_problem(refusal(old), 422, "invalid_option", "first")
    make_bank(settings.home, tiny, "first", rank=2)
    with pytest.raises(InvalidOption, match="built anew"):
        adopt(settings, old)
