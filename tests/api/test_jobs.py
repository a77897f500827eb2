import io
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.api.support import (
    StuckQueue,
    assert_problem,
    encode,
    explain,
    make_bank,
    picture,
    saliency,
    serving,
    wait_until,
)
from tests.deploy.cluster import class_photos, job_when, results, submitted
from tokencx_core.jobs import store as jobs


@pytest.fixture
def photos(tmp_path):
    return class_photos(tmp_path / "root" / "photos", 2, 3)


@pytest.fixture
def settings(settings, home, tiny, photos):
    make_bank(home, tiny, "first")
    return settings.model_copy(update={"image_roots": (photos.parent,)})


@pytest.fixture
def client(settings):
    with serving(settings, max_image_bytes=100_000) as client:
        yield client


def upload(client, files, **fields):
    return client.post("/jobs", files=[("image", file) for file in files], data=fields)


@pytest.mark.slow
def test_uploads_give_the_answers_of_explain_in_order_and_bad_ones_fail_alone(client, home):
    good = [encode(picture(seed)) for seed in (1, 2)]
    files = [
        ("../../é.png", good[0]),
        ("notes.txt", b"not a photo"),
        ("cut.png", good[0][:500]),
        ("huge.png", good[0] + bytes(200_000)),
        ("../../é.png", good[1]),
    ]
    url = submitted(upload(client, files, target="goldfish"))
    job = job_when(client, url)
    assert [job[k] for k in ("state", "total", "done", "failed")] == ["finished", 5, 5, 3]
    lines = results(client, url)
    assert [(line["index"], line["path"]) for line in lines] == list(
        enumerate(name for name, _ in files)
    )
    codes = [line["error"]["code"] for line in lines[1:4]]
    assert codes == ["not_an_image", "damaged_image", "too_large"]
    for line, data in zip((lines[0], lines[4]), good, strict=True):
        single = explain(client, data, target=1)
        np.testing.assert_allclose(saliency(line), saliency(single), atol=1e-4)
    assert not list(home.parent.rglob("é.png"))


@pytest.mark.slow
def test_results_are_paged_carry_later_names_and_lead_to_their_photos(client):
    url = submitted(client.post("/jobs", data={"folder": "photos", "target": 0}))
    job_when(client, url)
    client.put("/banks/tiny/classes/0/concepts/2", json={"name": "fins"})
    lines = results(client, url, offset=2, limit=2, maps=False)
    assert [line["path"] for line in lines] == ["0/2.jpg", "1/0.jpg"]
    concepts = lines[0]["explanations"][0]["concepts"]
    assert {c["id"]: c["name"] for c in concepts} == {0: None, 1: None, 2: "fins"}
    assert "heatmap" not in concepts[0]
    shown = Image.open(io.BytesIO(client.get(f"{url}/images/3?size=75").content))
    assert np.abs(np.int16(shown) - np.int16(picture(3, (75, 50)))).mean() < 8
    assert_problem(client.get(f"{url}/images/6"), 404, "not_found")
    assert [job["id"] for job in client.get("/jobs").json()["jobs"]] == [url[6:]]


@pytest.mark.slow
def test_nothing_outside_the_roots_is_listed_or_read(client, photos, tmp_path):
    outside = class_photos(tmp_path / "root-private", 1, 1)
    (photos / "door").symlink_to(outside)
    (photos / "link.jpg").symlink_to(outside / "0/0.jpg")
    (photos / "loop").symlink_to(photos)
    (photos / os.fsdecode(b"m\xff.jpg")).symlink_to(photos / "0/0.jpg")
    os.mkfifo(photos / "pipe.jpg")
    for folder in (str(outside), "../root-private", "photos/door", "photos/door/..", "a\0"):
        for route, more in (("/jobs", {}), ("/banks/tiny/builds", {"name": "x"})):
            response = client.post(route, json={"folder": folder, **more})
            assert_problem(response, 422, "invalid_option", "TOKENCX_IMAGE_ROOTS")
    url = submitted(client.post("/jobs", json={"folder": str(photos)}))
    job_when(client, url)
    found = {line["path"]: "error" in line for line in results(client, url)[6:]}
    assert found == {"door": True, "link.jpg": True, r"m\xff.jpg": False, "pipe.jpg": True}
    assert_problem(client.get(f"{url}/images/7"), 404, "not_found", "outside")


@pytest.mark.slow
def test_a_job_takes_a_list_of_photos_and_names_an_archive(client, photos):
    (photos / "some.txt").write_text("1/0.jpg\n../../elsewhere.jpg\n0/1.jpg")
    url = submitted(client.post("/jobs", json={"folder": "photos/some.txt"}))
    job_when(client, url)
    found = [(line["path"], "error" in line) for line in results(client, url)]
    assert found == [("1/0.jpg", False), ("0/1.jpg", False), ("../../elsewhere.jpg", True)]
    (photos / "set.zip").write_bytes(b"PK\x03\x04")
    response = client.post("/jobs", json={"folder": "photos/set.zip"})
    assert_problem(response, 422, "missing_image", "unpack")


@pytest.mark.slow
def test_a_refused_job_leaves_nothing_behind(settings, home):
    one = ("a.png", encode(picture()))
    with serving(settings, StuckQueue(), max_job_images=2, max_job_bytes=200_000) as client:
        assert_problem(upload(client, [one] * 3), 413, "too_large", "MAX_JOB_IMAGES")
        assert_problem(client.post("/jobs?folder=photos"), 413, "too_large", "MAX_JOB_IMAGES")
        assert_problem(upload(client, [("a", bytes(300_000))]), 413, "too_large", "MAX_JOB_BYTES")
        assert_problem(upload(client, [one], topk=2), 422, "invalid_option", "top_k")
        assert_problem(upload(client, [one], bank="x"), 422, "invalid_option", "no bank")
        assert_problem(upload(client, [one], target="x"), 422, "invalid_option", "no class")
        assert_problem(upload(client, [one], folder="photos"), 422, "invalid_option", "one of")
        assert_problem(client.post("/jobs", files={"file": one}), 422, "invalid_option", "'image'")
        assert_problem(client.post("/jobs"), 422, "missing_image")
        assert_problem(client.get(f"/jobs/{'0' * 32}"), 404, "unknown_job")
    assert [path.name for path in (home / "jobs").rglob("*")] == ["_open"]


def test_a_cancel_makes_room(settings):
    with serving(settings, StuckQueue(), max_jobs=1) as client:
        url = submitted(client.post("/jobs?folder=photos"))
        assert_problem(client.post("/jobs?folder=photos"), 429, "queue_full")
        assert client.delete(url).json()["state"] == "cancelled"
        submitted(client.post("/jobs?folder=photos"))
        client.delete(f"{url}?purge=true")
        assert_problem(client.get(url), 404, "unknown_job")


@pytest.mark.slow
def test_a_job_outlives_its_server_and_keeps_its_bank(settings, home, tiny):
    with serving(settings, StuckQueue()) as client:
        url = submitted(client.post("/jobs?folder=photos&target=0"))
    make_bank(home, tiny, "second")
    with serving(settings) as client:
        job_when(client, url)
        banks = [line["explanations"][0]["bank"]["name"] for line in results(client, url)]
    assert banks == ["first"] * 6


@pytest.mark.slow
def test_a_photo_that_kept_killing_the_server_is_passed_over(settings, home):
    with serving(settings, StuckQueue()) as client:
        url = submitted(client.post("/jobs?folder=photos"))
    job = jobs.Jobs(home).get(url[6:])
    job.save(job.read().model_copy(update={"starts": jobs.MAX_STARTS}))
    with serving(settings) as client:
        assert job_when(client, url)["failed"] == 1
        assert results(client, url)[0]["error"]["code"] == "worker_died"


def test_ended_jobs_expire_and_unfinished_ones_do_not(settings, home):
    with serving(settings, StuckQueue(), job_retention=0.2) as client:
        ended, waiting = (submitted(client.post("/jobs?folder=photos")) for _ in range(2))
        abandoned = jobs.Jobs(home).new()
        for folder in (abandoned.uploads, abandoned.folder):
            os.utime(folder, (time.time() - 4000,) * 2)
        assert client.delete(ended).json()["expires_at"]
        wait_until(lambda: not ((home / ended[1:]).exists() or abandoned.folder.exists()))
        assert client.get(waiting).status_code == 200


@pytest.mark.slow
def test_a_build_lists_what_it_skipped_and_can_be_cancelled(client, photos, tmp_path):
    (photos / "1/link.jpg").symlink_to(class_photos(tmp_path / "private", 1, 1) / "0/0.jpg")
    (photos / "church").mkdir()
    (photos / "church/broken.jpg").write_bytes(b"no photo")

    def build(name):
        return client.post("/banks/tiny/builds", json={"folder": "photos", "name": name})

    assert_problem(build("first"), 409, "bank_exists")
    assert_problem(build("../up"), 422, "invalid_option", "name")
    unwanted = submitted(build("unwanted"))
    with ThreadPoolExecutor() as pool:
        (wanted,) = [submitted(r) for r in pool.map(build, ["wanted"] * 4) if r.status_code != 409]
    assert_problem(build("wanted"), 409, "bank_exists", wanted)
    job_when(client, unwanted, lambda job: job["state"] == "running")
    assert client.delete(unwanted).json()["state"] == "cancelled"
    job = job_when(client, wanted)
    assert (job["state"], job["failed"]) == ("finished", 2)
    skipped, _, left_out = results(client, wanted)
    assert left_out["class"] == "church" and "church was left out" in left_out["error"]["detail"]
    assert (skipped["path"], skipped["error"]["code"]) == ("1/link.jpg", "not_found")
    banks = client.get("/banks/tiny").json()["banks"]
    assert {bank["name"]: bank["active"] for bank in banks} == {"first": True, "wanted": False}
