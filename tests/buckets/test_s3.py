"""Against a real S3 server. One file holds these tests, so that it starts only once."""

import json
import logging
from collections import Counter

import fsspec
import pytest
import s3fs

from tests.api.support import StuckQueue, assert_problem, encode, make_bank, picture, serving
from tests.buckets.s3 import KEY, SECRET
from tests.buckets.shards import write_shard
from tests.deploy.cluster import class_photos, job_when, results, submitted
from tokencx.cli import main
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_bank_store.exemplar_photos import PhotoFinder
from tokencx_core.catalog import find_model
from tokencx_core.datasets import list_photos, read_dataset
from tokencx_core.datasets.masks import draw_mask
from tokencx_core.errors import BucketUnreachable, InvalidOption, NotAnImage, NotFound, TooLarge
from tokencx_core.images.files import read_file
from tokencx_core.jobs.store import Jobs
from tokencx_core.storage.buckets import as_path
from tokencx_worker.passes.reading import batches
from tokencx_worker.serving.jobs.child import JobRun

pytestmark = pytest.mark.slow

PHOTO = encode(picture(0, (16, 16)), "JPEG")


def described(dataset):
    return [
        (e.relative, e.labels, e.split, e.metadata, e.boxes, e.digest()) for e in dataset.entries
    ]


def without_timings(answer):
    return answer.get("error") or answer["explanations"]


def test_a_listing_of_several_pages_is_whole_and_in_order(s3):
    names = [f"{number:04}.jpg" for number in range(1100)]
    for name in names:
        s3.put(f"photos/many/{name}", b"x")
    s3.put("photos/many-more/0.jpg", b"x")

    assert [entry.relative for entry in list_photos(as_path("s3://photos/many")).entries] == names
    assert sum("continuation-token" in line for line in s3.proxy.requests) == 1


def test_a_bucket_gives_the_same_dataset_as_the_disk(s3, tmp_path, tiny):
    names = ["train/a/1.jpg", "train/a b/é+%20 [1]*.jpg", "train/a.b/x::y#1.jpg", "val/a/1.jpg"]
    files = {f"set/{name}": PHOTO + name.encode() for name in [*names, ".git/1.jpg"]}
    files["set/labels.csv"] = "\n".join(["file,label", *(f"{n},tench" for n in names)]).encode()
    files["groups.csv"] = b"file,site\ntrain/a/1.jpg,north\nval/a/1.jpg,south"
    files["masks.csv"], files["m/1.png"] = b"file,mask\nval/a/1.jpg,m/1.png", encode(picture())
    files["boxes/val/a/1.txt"] = b"0 0.5 0.5 0.2 0.2"
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        s3.put(f"photos/same/{name}", data)

    def read(root, source):
        tables = {"groups": root / "groups.csv", "masks": root / "masks.csv"}
        return read_dataset(root / source, tiny.classes, boxes=root / "boxes", **tables)

    for source in ("set", "set/labels.csv", "set/val"):
        there, here = read(as_path("s3://photos/same"), source), read(tmp_path, source)
        assert described(there) == described(here)
    assert there.entries[0].location == "s3://photos/same/set/val/a/1.jpg"
    drawn = [draw_mask(own.entries[0].mask, (), (150, 100), tiny) for own in (there, here)]
    assert (drawn[0] == drawn[1]).all()


def test_reads_are_concurrent_retried_and_made_once(s3):
    for number in range(40):
        s3.put(f"photos/flaky/{number:02}.jpg", PHOTO + bytes([number]))
    entries, tries = list_photos(as_path("s3://photos/flaky")).entries, Counter()
    s3.proxy.breaks = lambda line: tries.update([line]) or ("7.jpg" in line and tries[line] < 4)
    s3.proxy.delay = 0.2

    found = [*batches(entries, lambda entry: entry.read()[-1], 8, pytest.fail, most=24)]
    assert sum(found, []) == [*range(24)]  # noqa: RUF017
    assert s3.proxy.most_at_once > 4
    assert sorted(tries.values()) == [1] * 22 + [4] * 2


def test_a_bad_object_is_its_own_fault_and_an_outage_is_not(s3):
    s3.put("photos/bad/empty.jpg", b"")
    s3.put("photos/bad/large.jpg", PHOTO)
    folder = as_path("s3://photos/bad")
    for name, error in {"empty": NotAnImage, "large": TooLarge, "absent": NotFound}.items():
        with pytest.raises(error):
            read_file(folder / f"{name}.jpg", 100)
    for absent in ("s3://photos/ba", "s3://no-such-bucket/a", "s3://photos/b*"):
        with pytest.raises(InvalidOption, match="No such file or folder"):
            list_photos(as_path(absent))
    entries = list_photos(folder).entries
    s3.proxy.breaks = lambda line: True
    with pytest.raises(BucketUnreachable, match="s3://photos/bad/"):
        list(batches(entries, lambda entry: entry.read(), 8, pytest.fail))


@pytest.mark.parametrize("secret", ["dummy-wrong-secret", None])
def test_wrong_credentials_are_named_and_not_repeated(s3, monkeypatch, capsys, caplog, secret):
    s3.put("photos/private/1.jpg", PHOTO)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    if secret:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    else:
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with caplog.at_level(logging.INFO):
        assert main(["explain", "s3://photos/private"]) == 1
        with pytest.raises(BucketUnreachable):
            read_file(as_path("s3://photos/private/1.jpg"), None)
    said = capsys.readouterr().err + caplog.text
    assert "credentials" in said
    assert "dummy" not in said


def test_explain_resumes_and_keeps_each_photos_own_results(s3, home, tmp_path, capsys):
    url = s3.put_folder("photos/run", class_photos(tmp_path / "photos", 2, 1))
    common = ["--model", "tiny", "--home", str(home), "--method", "saliency", "--refine", "none"]
    common += ["--out", str(tmp_path / "out"), "--format", "coco,label_studio,labelme"]

    def run(*sources):
        assert main(["explain", *sources, *common]) == 0
        printed = capsys.readouterr()
        return [json.loads(line) for line in printed.out.splitlines()], printed.err

    there, _ = run(url)
    assert [line["path"] for line in there] == [f"{url}/0/0.jpg", f"{url}/1/0.jpg"]
    assert f"{url}/0/0.jpg" in (tmp_path / "out/tokencx-label_studio.json").read_text()
    assert "2 from an earlier run" in run(url)[1]
    both, _ = run(url, str(tmp_path / "photos"))
    assert [*map(without_timings, both[2:])] == [*map(without_timings, there)]
    assert json.loads((tmp_path / "out/0/0.jpg.json").read_text())["path"] == there[0]["path"]
    assert main(["explain", url, "--out", "s3://photos/out"]) == 1
    assert "--out must be a path on disk" in capsys.readouterr().err


def test_a_server_reads_only_its_prefixes_and_waits_for_its_bucket(s3, settings, tiny, tmp_path):
    photos = class_photos(tmp_path / "photos", 2, 3)
    write_shard(photos.with_name("shards") / "train.parquet", sorted(photos.rglob("*.jpg")))
    s3.put_folder("photos/team/a", photos)
    s3.put_folder("photos/team/shards", photos.with_name("shards"))
    for key in ("photos/team-secret/secret.jpg", "photos/secret/secret.jpg", "secret/secret.jpg"):
        s3.put(key, PHOTO)
    (tmp_path / "secret.jpg").write_bytes(PHOTO)
    rows = ["a/0/0.jpg", "../secret/secret.jpg", "s3://photos/team-secret/secret.jpg"]
    rows += ["s3://secret/secret.jpg", "../../secret/secret.jpg", str(tmp_path / "secret.jpg")]
    rows += ["../secret/x.parquet/0/a.jpg", f"{s3.endpoint}/secret/secret.jpg"]
    s3.put("photos/team/list.txt", "\n".join(rows).encode())
    make_bank(settings.home, tiny, "first")

    with serving(settings, image_roots=(as_path("s3://photos/team"), photos), decoders=1) as client:

        def explained(folder):
            url = submitted(client.post("/jobs", json={"folder": folder, "target": 0}))
            assert job_when(client, url)["state"] == "finished"
            return url, results(client, url)

        outside = [
            "s3://photos",
            "s3://photos/team-secret",
            "s3://photos/team/../secret",
            "../secret",
        ]
        outside += ["s3://photos/team*", "s3://photos/team/%2e%2e/secret", "s3a://photos/team"]
        outside += ["simplecache::s3://photos/team", "s3://photos/team/a::s3://secret"]
        outside += [
            f"file://{tmp_path}",
            f"{s3.endpoint}/secret",
            f"s3://{KEY}:{SECRET}@photos/team",
        ]
        for folder in outside:
            for route, more in {"/jobs": {}, "/audits/tiny": {"groups": folder}}.items():
                refusal = client.post(route, json={"folder": "a" if more else folder, **more})
                assert_problem(refusal, 422, "invalid_option")
                assert SECRET not in refusal.text
        _, listed = explained("list.txt")
        assert ["error" in line for line in listed] == [False] + [True] * (len(rows) - 1)
        assert not [line for line in s3.proxy.requests if "secret" in line.partition("/team/")[0]]
        assert client.get("/web/folders?under=shards").json() == {"names": ["train.parquet"]}

        expected = [*map(without_timings, explained(str(photos))[1])]
        url, lines = explained("s3://photos/team/shards")
        assert [*map(without_timings, lines)] == expected
        assert client.get(f"{url}/images/5").headers["content-type"] == "image/jpeg"

        s3.proxy.breaks = lambda line: ".jpg" in line
        url = submitted(client.post("/jobs", json={"folder": "a", "target": 0}))
        waiting = job_when(client, url, lambda job: job["error"])
        assert (waiting["state"], waiting["failed"]) == ("queued", 0)
        assert waiting["error"]["code"] == "bucket_unreachable"
        s3.proxy.breaks = lambda line: True
        assert_problem(client.post("/jobs", json={"folder": "a"}), 503, "bucket_unreachable")
        s3.proxy.reset()
        assert job_when(client, url)["error"] is None
        assert [*map(without_timings, results(client, url))] == expected

        assert "x-photo-changed" not in client.get(f"{url}/images/0").headers
        s3.put("photos/team/a/0/0.jpg", PHOTO)
        assert client.get(f"{url}/images/0").headers["x-photo-changed"] == "true"
    stored = b"".join(file.read_bytes() for file in (settings.home / "jobs").rglob("*.json*"))
    assert b"dummy" not in stored


def test_a_long_task_waits_for_its_bucket_and_then_finishes(s3, settings, tiny, tmp_path):
    url = s3.put_folder("photos/task", class_photos(tmp_path / "photos", 2, 3))
    settings = settings.model_copy(update={"image_roots": (as_path(url),)})
    with serving(settings, StuckQueue()) as client:
        body = {"folder": url, "name": "second", "rank": 2}
        id = submitted(client.post("/banks/tiny/builds", json=body)).rpartition("/")[2]
    job = Jobs(settings.home).get(id)

    def attempt(breaks):
        s3.proxy.breaks = breaks
        JobRun(settings, job, job.read()).run()
        return (record := job.read()).state, record.failed, record.error and record.error.code

    assert attempt(lambda line: True) == ("queued", 0, "bucket_unreachable")
    assert attempt(lambda line: "/1/2.jpg" in line) == ("queued", 0, "bucket_unreachable")
    assert attempt(lambda line: False) == ("finished", 0, None)
    assert BankStore(settings.home).verify(tiny, "second").class_ids == (0, 1)


def test_an_exemplars_photo_is_found_in_a_bucket(s3):
    s3.put("photos/bank/n01/1.jpg", PHOTO)
    finder = PhotoFinder([as_path("s3://photos/bank")])
    assert finder.read("train/n01/1.jpg", 10**6) == PHOTO
    assert finder.find("n01/2.jpg") is None


def test_a_model_and_a_bank_travel_through_a_bucket(s3, home, tiny, tmp_path, capsys):
    s3.put("store/readme", b"x")
    bank, other = make_bank(home, tiny, "first"), tmp_path / "other"
    ConceptNames(home).give("tiny", bank, 0, 1, "fin")

    def run(line, home):
        assert main([*line.split(), "--home", str(home)]) == 0, capsys.readouterr().err

    run("models export tiny s3://store/tiny", home)
    run("banks export first s3://store/first", home)
    run("models import s3://store/tiny", other)
    run("banks import s3://store/first --name second", other)
    run("banks import s3://store/first/banks/first/bank", other)

    assert find_model(other, "tiny") == tiny
    weights = fsspec.filesystem("s3").cat_file("store/tiny/model/model.safetensors")
    assert weights == (other / "models/tiny/model.safetensors").read_bytes()
    store = BankStore(other)
    assert (store.names("tiny"), store.active("tiny")) == (["first", "imported", "second"], "first")
    for name in ("first", "second"):
        assert ConceptNames(other).of_bank("tiny", store.open(tiny, name)) == {0: {1: "fin"}}
