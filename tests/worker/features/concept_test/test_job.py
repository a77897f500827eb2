import shutil

import pytest

from tests.api.support import StuckQueue, assert_problem, make_bank, serving
from tests.deploy.cluster import job_when, results, submitted
from tests.deploy.conftest import cluster, redis_server  # noqa: F401
from tokencx_bank_store.saved import SavedConcepts

URL = "/concepts/tiny/tests"
ASKED = {"target": "tench", "images": "marked", "concepts": {"mark": "used"}, "random": "nothing"}


@pytest.mark.slow
def test_a_test_runs_through_redis_and_goes_on_after_its_worker_stops(
    cluster,  # noqa: F811
    folders,
    home,
    tiny,
    tmp_path,
):
    photos = shutil.copytree(folders, tmp_path / "photos")
    (photos / "used" / "notes.png").write_text("not a photo")
    make_bank(home, tiny, "first")
    worker, http = cluster.start("build-worker"), cluster.api().http
    url = submitted(http.post(URL, json=ASKED | {"save": True}))
    assert_problem(http.get(f"{url}/report"), 404, "not_found", "once a job has finished")
    job_when(http, url, lambda job: job["done"] or job["ended_at"])
    worker.terminate()
    worker.wait()
    cluster.start("build-worker")

    job = job_when(http, url)
    assert (job["state"], job["done"], job["failed"]) == ("finished", job["total"], 1), job
    assert results(http, url)[0]["path"].endswith("used/notes.png")
    found = http.get(job["report_url"], params={"format": "json"}).json()
    (concept,) = found["concepts"]
    assert (found["bank"], concept["name"], concept["saved"]) == ("first", "mark", True)
    page = http.get(job["report_url"])
    assert concept["verdict"][:20] in page.text
    (policy,) = page.headers.get_list("content-security-policy")
    assert "sandbox" in policy and "img-src data:" in policy
    assert [info.name for info in SavedConcepts(home).of("tiny")] == ["mark"]


@pytest.mark.slow
def test_an_embedded_test_can_be_cancelled_and_says_why_it_fails(settings, folders):
    with serving(settings, image_roots=(folders,)) as client:
        failing = submitted(client.post(URL, json=ASKED | {"random": "used"}))
        waiting = submitted(client.post(URL, json=ASKED | {"save": True}))
        assert client.delete(waiting).json()["state"] == "cancelled"
        assert "same photos are on both sides" in job_when(client, failing)["error"]["detail"]
        assert client.get("/concepts/tiny").json() == {"model": "tiny", "concepts": []}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target": "tensh"}, "no class"),
        ({"concepts": {}}, "1 to 20 concepts"),
        ({"concepts": {"a": "used", "A": "unused"}}, "Two concepts"),
        ({"concepts": {"a": ".."}}, "TOKENCX_IMAGE_ROOTS"),
        ({"random": "nowhere"}, "TOKENCX_IMAGE_ROOTS"),
    ],
)
def test_a_bad_request_is_refused_at_once(settings, folders, change, words):
    with serving(settings, StuckQueue(), image_roots=(folders,)) as client:
        assert_problem(client.post(URL, json=ASKED | change), 422, "invalid_option", words)
        assert client.get("/jobs").json()["jobs"] == []
