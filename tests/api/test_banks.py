import io

import numpy as np
import pytest
from PIL import Image

from tests.api.support import StuckQueue, assert_problem, encode, make_bank, picture, serving
from tokencx.cli import main
from tokencx_bank_store import Exemplar
from tokencx_bank_store.exemplar_photos import PhotoFinder

EXEMPLARS = [
    Exemplar(0, 1, "a", "n01440764/a.png", 150, 100, 7, 2.0),
    Exemplar(0, 2, "b", "n01440764/b.png", 150, 100, 0, 1.0),
    Exemplar(2, 1, "c", "n01440764/c.png", 150, 100, 24, 3.0),
]
TENCH = "/banks/tiny/classes/tench"


@pytest.fixture
def shelf(settings, tiny, tmp_path):
    """A server with two banks, whose photo `a` is there and whose photo `c` is another one."""
    make_bank(settings.home, tiny, "first", exemplars=EXEMPLARS)
    make_bank(settings.home, tiny, "second", rank=5, activate=False)
    folder = tmp_path / "photos" / "n01440764"
    folder.mkdir(parents=True)
    picture().save(folder / "a.png")
    picture(size=(100, 150)).save(folder / "c.png")
    with serving(settings, StuckQueue(), image_roots=(folder.parent.resolve(),)) as client:
        yield client


def test_banks_are_listed_with_provenance_and_a_damaged_one_with_its_fault(shelf, home):
    (home / "banks/tiny/torn").mkdir()
    first, second, torn = shelf.get("/banks/tiny").json()["banks"]
    assert (first["name"], first["active"], first["classes"]) == ("first", True, 2)
    assert first["provenance"] == {"seed": 7}
    assert (second["active"], second["rank"]) == (False, 5)
    assert "bases.safetensors" in torn["error"]
    assert first in shelf.get("/banks").json()["banks"]


def test_classes_are_searched_and_paged(shelf):
    def page(query):
        answer = shelf.get(f"/banks/tiny/classes?{query}").json()
        return answer["total"], [(c["class_id"], c["has_basis"]) for c in answer["classes"]]

    assert page("offset=1&limit=2") == (1000, [(1, True), (2, False)])
    assert page("q=CRANE") == (2, [(134, False), (517, False)])
    assert page("has_basis=true") == (2, [(0, True), (1, True)])


def test_a_class_shows_its_concepts_and_diagnostics(shelf):
    tench = shelf.get(TENCH).json()
    assert tench == shelf.get("/banks/tiny/classes/N01440764").json()
    assert tench["diagnostics"] == {"relative_error": 0.5}
    counts = [len(shelf.get(c["exemplars_url"]).json()["exemplars"]) for c in tench["concepts"]]
    assert counts == [2, 0, 1]
    assert len(shelf.get(f"{TENCH}?bank=second").json()["concepts"]) == 5
    assert shelf.get("/banks/tiny/classes/church").json()["concepts"] == []


def test_a_box_is_three_patches_wide_and_ends_at_the_photos_edge(shelf):
    exemplars = shelf.get(f"{TENCH}/exemplars").json()["exemplars"]
    assert [e["box"] for e in exemplars] == [[30, 0, 120, 60], [0, 0, 60, 40], [90, 60, 150, 100]]
    limited = shelf.get(f"{TENCH}/exemplars?limit=1").json()["exemplars"]
    assert [e["image_id"] for e in limited] == ["a", "c"]


def test_a_crop_is_the_box_of_the_right_photo_or_nothing(shelf):
    there, absent, other = shelf.get(f"{TENCH}/exemplars").json()["exemplars"]
    crop = np.array(Image.open(io.BytesIO(shelf.get(there["crop_url"]).content)), int)
    assert np.abs(crop - np.array(picture())[0:60, 30:120]).mean() < 4
    assert absent["crop_url"] is None
    assert_problem(shelf.get(f"{TENCH}/exemplars/0/2/crop"), 404, "not_found", "IMAGE_ROOTS")
    assert_problem(shelf.get(other["crop_url"]), 404, "not_found", "100 x 150")


@pytest.mark.parametrize(
    ("url", "status", "code"),
    [
        ("/banks/resnet", 404, "unknown_model"),
        ("/banks/tiny/classes/unicorn", 404, "unknown_class"),
        ("/banks/tiny/classes/crane", 422, "ambiguous_class"),
        ("/banks/tiny/classes/church/exemplars", 404, "not_found"),
        ("/banks/vit_b16/classes/0/exemplars", 404, "unknown_bank"),
        (f"{TENCH}/exemplars/0/9/crop", 404, "not_found"),
        (f"{TENCH}/exemplars?bank=third", 422, "invalid_option"),
        (f"{TENCH}/exemplars?concept=3", 422, "invalid_option"),
        (f"{TENCH}/exemplars?concpet=1", 422, "invalid_option"),
        ("/banks/tiny/classes?limit=0", 422, "invalid_option"),
    ],
)
def test_an_unknown_name_is_404_in_a_path_and_422_in_an_option(client, url, status, code):
    assert_problem(client.get(url), status, code)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path.resolve()


@pytest.mark.parametrize("root", ["data", "data/train", "data/train/n01"])
@pytest.mark.parametrize(
    "rel_path", ["n01/x.jpg", "train/n01/x.jpg", "/ILSVRC/CLS/train/n01/x.jpg"]
)
def test_a_photo_is_found_from_a_root_above_or_below(tmp_path, root, rel_path):
    photo = touch(tmp_path / "data/train/n01/x.jpg")
    assert PhotoFinder([(tmp_path / root).resolve()]).find(rel_path) == photo


def test_a_photo_of_the_same_name_is_not_mistaken_for_the_exemplar(tmp_path):
    train = touch(tmp_path / "train/n01/x.jpg")
    touch(tmp_path / "val/n01/x.jpg")
    finder = PhotoFinder([tmp_path.resolve()])
    assert finder.find("train/n01/x.jpg") == train
    assert finder.find("n01/x.jpg") is None
    assert PhotoFinder([train.parent]).find("n02/x.jpg") is None


def test_nothing_outside_the_roots_is_found(tmp_path):
    private = touch(tmp_path / "private/x.jpg")
    root = touch(tmp_path / "root/n01/own.jpg").parents[1]
    (root / "n01/link.jpg").symlink_to(private)
    (root / "linked").symlink_to(private.parent)
    (root / "n01/loop.jpg").symlink_to("loop.jpg")
    finder = PhotoFinder([root])
    assert finder.find("n01/own.jpg")
    for rel_path in ("../private/x.jpg", str(private), "n01/link.jpg", "linked/x.jpg"):
        assert finder.find(rel_path) is None
    for rel_path in ("", "n01", "n01/loop.jpg", "a\0/b", "x" * 5000 + "/y"):
        assert finder.find(rel_path) is None


@pytest.mark.slow
def test_a_damaged_model_spoils_only_its_own_banks(settings, home, tiny, capsys):
    make_bank(home, tiny, "first")
    make_bank(home, tiny.model_copy(update={"name": "broken"}), "second")
    (home / "models/broken").mkdir()
    (home / "models/broken/model.json").write_text('{"name": "bro')
    with serving(settings, StuckQueue()) as client:
        errors = {bank["name"]: bank["error"] for bank in client.get("/banks").json()["banks"]}
    assert errors["first"] is None
    assert "model.json of 'broken'" in errors["second"]
    assert main(["banks", "list", "--home", str(home)]) == 0
    listed, said = capsys.readouterr()
    assert "first" in listed
    assert "model.json of 'broken'" in said
    assert main(["banks", "verify", "--home", str(home)]) == 1


@pytest.mark.parametrize("route", ["/explain", "/jobs"])
@pytest.mark.parametrize("method", ["token_cx", "grad_cam"])
def test_an_unknown_bank_is_the_same_error_for_every_method_and_route(client, route, method):
    answer = client.post(f"{route}?method={method}&bank=nope", files={"image": encode(picture())})
    assert_problem(answer, 422, "invalid_option", "nope")
