"""Stored crops: those that a build keeps, and those that `banks index` finds."""

import io
import json
import shutil
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from pydantic import SecretStr

from tests.api.support import StuckQueue, assert_problem, explain, make_bank, picture, serving
from tests.deploy.cluster import class_photos
from tokencx.cli import main
from tokencx_bank_store import BankStore
from tokencx_worker.features.build.build import BuildPlan, build_bank

TENCH = "/banks/tiny/classes/0/exemplars"


@pytest.fixture
def photos(tmp_path):
    return class_photos(tmp_path / "photos", 2, 3)


@pytest.fixture
def banks(home):
    def run(command, folder, *flags):
        return main(["banks", command, str(folder), "--model", "tiny", "--home", str(home), *flags])

    return run


def pixels(client, url):
    return np.array(Image.open(io.BytesIO(client.get(url).content)), int)


def test_a_built_bank_shows_its_crops_after_the_photos_have_gone(settings, photos, banks):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0).transpose(Image.Transpose.ROTATE_90).save(photos / "0/0.jpg", exif=exif, quality=95)
    assert banks("build", photos, "--name", "mine", "--activate") == 0
    shutil.rmtree(photos)
    assert len(list((settings.home / "banks/tiny/mine").iterdir())) == 5  # and so no pixels
    with serving(settings, StuckQueue()) as client:
        exemplars = client.get(TENCH).json()["exemplars"]
        assert {each["image_id"] for each in exemplars} == {"0", "1", "2"}
        for each in exemplars:
            photo, (x0, y0, x1, y1) = np.array(picture(int(each["image_id"]))), each["box"]
            assert each["source"] == "bank"
            assert np.abs(pixels(client, each["crop_url"]) - photo[y0:y1, x0:x1]).mean() < 8
            assert np.abs(pixels(client, each["photo_url"]) - photo).mean() < 8


@pytest.mark.parametrize("command", ["build", "index"])
def test_a_plain_key_sees_no_picture_from_outside_the_roots(settings, tiny, photos, banks, command):
    if command == "index":
        make_bank(settings.home, tiny, "mine")
    flags = ["--name", "mine", "--activate"] if command == "build" else []
    assert banks(command, photos, *flags) == 0
    keys = SecretStr("reader"), SecretStr("admin:owner")
    reader, owner = ({"Authorization": f"Bearer {key}"} for key in ("reader", "owner"))
    with serving(settings, StuckQueue(), api_keys=keys) as client:
        first = client.get(TENCH, headers=owner).json()["exemplars"][0]
        urls = first["crop_url"], first["photo_url"]
        assert [client.get(url, headers=owner).status_code for url in urls] == [200, 200]
        assert [client.get(url, headers=reader).status_code for url in urls] == [404, 404]
        assert "/crop" not in client.get(TENCH, headers=reader).text
    for allowed in ({"image_roots": (photos.resolve(),)}, {"share_crops": True}):
        with serving(settings, StuckQueue(), api_keys=keys, **allowed) as client:
            assert [client.get(url, headers=reader).status_code for url in urls] == [200, 200]


def test_no_crops_keeps_no_pixels_and_the_roots_still_give_pictures(settings, photos, banks):
    assert banks("build", photos, "--name", "mine", "--activate", "--no-crops") == 0
    assert not list(settings.home.rglob("*.zip"))
    with serving(settings, StuckQueue(), image_roots=(photos.resolve(),)) as client:
        first = client.get(TENCH).json()["exemplars"][0]
        assert pixels(client, first["photo_url"]).shape == (100, 150, 3)


def test_a_resumed_build_keeps_the_crops_of_its_first_run(settings, photos):
    def stop_at_goldfish(event):
        if getattr(event, "label", "") == "goldfish":
            raise KeyboardInterrupt

    plan = BuildPlan(photos, "tiny", "mine")
    with pytest.raises(KeyboardInterrupt):
        build_bank(settings, plan, stop_at_goldfish)
    bank = build_bank(settings, plan)
    for class_id in (0, 1):
        stored = BankStore(settings.home).crops(bank, "bank").exemplars(class_id)
        assert stored == bank.exemplars(class_id) != []


@pytest.mark.parametrize("recipe", ["parts", "published"])
def test_an_index_finds_the_peaks_that_explanations_give(settings, photos, banks, tmp_path, recipe):
    banks("build", photos, "--name", "mine", "--activate", "--no-crops", "--recipe", recipe)
    own = tmp_path / "own"
    (own / "Tench").mkdir(parents=True)
    for number in range(12):
        picture(20 + number).save(own / "Tench" / f"{number}.png")
    assert banks("index", own) == 0
    with serving(settings) as client:
        peaks = [
            (-concept["score"], concept["peak"]["patch_id"], f"Tench/{path.name}")
            for path in (own / "Tench").iterdir()
            for concept in explain(client, path.read_bytes(), target=0)["explanations"][0][
                "concepts"
            ]
            if concept["id"] == 1 and concept["score"] > 0
        ]
        shutil.rmtree(own)
        found = client.get(f"{TENCH}?concept=1").json()
        assert found["sources"] == ["index"]
        assert [(-e["activation"], e["patch_id"], e["rel_path"]) for e in found["exemplars"]] == [
            (pytest.approx(score, abs=1e-3), *rest) for score, *rest in sorted(peaks)[:10]
        ]
        assert {each["source"] for each in found["exemplars"]} == {"index"}
        assert pixels(client, found["exemplars"][0]["photo_url"]).shape == (100, 150, 3)
        assert len(client.get(f"{TENCH}?concept=1&limit=2").json()["exemplars"]) == 2
        assert client.get(f"{TENCH}?source=bank").json()["exemplars"][0]["crop_url"] is None
        assert_problem(client.get(f"{TENCH}/1/11/crop?source=index"), 404, "not_found")


def test_loose_photos_go_to_their_predicted_class(settings, tiny, banks, tmp_path, capsys):
    own = tmp_path / "own"
    own.mkdir()
    for number in range(5):
        picture(number).save(own / f"{number}.png")
    with serving(settings) as client:
        predicted = {
            path.name: explain(client, path.read_bytes())["predictions"][0]["class_id"]
            for path in own.iterdir()
        }
    chosen = predicted["0.png"]
    expected = {name for name, class_id in predicted.items() if class_id == chosen}
    shutil.copytree(own, tmp_path / "train" / str(chosen))
    bank = build_bank(settings, BuildPlan(tmp_path / "train", "tiny", "mine", activate=True))
    (own / "cut.png").write_bytes(b"\x89PNG")
    assert banks("index", own) == 0
    printed = capsys.readouterr()
    assert printed.out == f"Indexed tiny/mine. Photos: {len(expected)}. Classes: 1.\n"
    assert "cut.png" in printed.err
    stored = BankStore(settings.home).crops(bank, "index").exemplars(chosen)
    assert {each.rel_path for each in stored} == expected

    shutil.move(own, tmp_path / "train" / "church")
    shutil.rmtree(tmp_path / "train" / str(chosen))
    assert banks("index", tmp_path / "train") == 1
    assert "shows a class of the bank 'mine'" in capsys.readouterr().err
    assert banks("index", tmp_path / "train", "--predict") == 0


def test_a_folder_without_photos_is_one_line(settings, tiny, banks, tmp_path, capsys):
    make_bank(settings.home, tiny, "first")
    (tmp_path / "empty").mkdir()
    for folder, cause in (("empty", "holds no photos"), ("absent", "No such file")):
        assert banks("index", tmp_path / folder) == 1
        (line,) = capsys.readouterr().err.strip().splitlines()
        assert cause in line


def test_crops_of_a_newer_format_or_cut_off_are_refused_by_name(settings, photos):
    build_bank(settings, BuildPlan(photos, "tiny", "mine", activate=True))
    (path,) = settings.home.glob("banks/tiny/_crops/mine.*/bank/0.zip")
    with ZipFile(path) as archive:
        listing = json.loads(archive.read("exemplars.json"))
    assert listing["format_version"] == 1
    with ZipFile(path, "w") as archive:
        archive.writestr("exemplars.json", json.dumps(listing | {"format_version": 2}))
    with serving(settings, StuckQueue()) as client:
        assert_problem(client.get(TENCH), 422, "invalid_bank", "newer tokencx")
        path.write_bytes(path.read_bytes()[:100])
        assert_problem(client.get(TENCH), 422, "invalid_bank", "bank/0.zip")
