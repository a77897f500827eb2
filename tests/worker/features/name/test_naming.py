"""Real SigLIP, on pictures in which each concept's peak lies on a known thing."""

import json
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from tests.api.support import assert_problem, encode, explain, make_bank, serving
from tests.deploy.cluster import class_photos, job_when, submitted
from tokencx.cli import main
from tokencx_bank_store import BankStore, ConceptNames, Exemplar
from tokencx_bank_store.search import ANY_TEXT
from tokencx_bank_store.suggestions import Suggestions
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.errors import InvalidOption, InvalidSetting
from tokencx_core.jobs.store import Jobs
from tokencx_core.settings import Settings
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.features.name import banks, siglip
from tokencx_worker.features.name.choosing import Chooser
from tokencx_worker.features.name.embedding import _around
from tokencx_worker.features.name.exemplar_views import photos_under
from tokencx_worker.passes.progress import Notice, Progress, ignore
from tokencx_worker.serving.jobs import launch

pytestmark = pytest.mark.slow

SAMPLES = files("tokencx_api.web") / "static/samples"
CAT, TEXT, COFFEE = range(3)
PEAKS = {CAT: 6, TEXT: 22, COFFEE: 9}  # of 5 x 5 patches


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, downloading):
    with downloading():
        return siglip.Siglip(Settings(home=tmp_path_factory.mktemp("home"), precision="fast"))


@pytest.fixture(autouse=True)
def one_siglip(loaded, monkeypatch):
    """So that the vocabulary is embedded once."""
    monkeypatch.setattr(banks, "Siglip", lambda settings: loaded)


def collage():
    canvas = Image.new("RGB", (400, 400), "white")
    canvas.paste(Image.open(SAMPLES / "cat.jpg").resize((250, 280)), (0, 0))
    canvas.paste(Image.open(SAMPLES / "espresso.jpg").resize((150, 200)), (250, 20))
    ImageDraw.Draw(canvas).text((40, 330), "Copyright 2011", "black", font_size=46)
    return canvas


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    collage().save(tmp_path / "photos" / "a.png")
    return tmp_path / "photos"


@pytest.fixture
def bank(home, tiny):
    """Concept 3 has no exemplar."""
    exemplars = [Exemplar(k, 1, "a", "a.png", 400, 400, at, 1.0) for k, at in PEAKS.items()]
    return make_bank(home, tiny, "first", rank=4, exemplars=exemplars)


def run(home, *arguments):
    return main(["banks", *map(str, arguments), "--model", "tiny", "--home", str(home)])


def suggested(home, bank):
    return Suggestions(home, "tiny", bank).names()


def test_a_place_is_what_transformers_own_head_makes_of_its_token_alone(loaded):
    _, tokens = loaded.photo(collage())
    rows = tokens[3, :4]
    with torch.inference_mode():
        theirs = torch.nn.functional.normalize(loaded._vision.head(rows[:, None]))
    torch.testing.assert_close(loaded.places(rows), theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("grid", [(14, 14), (7, 7), (5, 9), (37, 37)])
def test_a_window_lies_on_its_peak_whatever_the_grid(grid):
    centres = (torch.stack(torch.meshgrid([torch.arange(14)] * 2, indexing="ij"), -1) + 0.5) / 14
    row, column = grid[0] // 3, grid[1] * 2 // 3
    peak = Exemplar(0, 1, "", "", None, None, row * grid[1] + column, 1.0)
    expected = [(row + 0.5) / grid[0], (column + 0.5) / grid[1]]
    assert _around(centres, [peak], grid)[0].tolist() == pytest.approx(expected, abs=0.01)


def test_concepts_are_named_and_found_by_what_lies_at_their_peaks(home, bank, photos, capsys):
    assert run(home, "search", "a cat") == 1
    assert "banks name first" in capsys.readouterr().err
    assert run(home, "name") == 1
    assert "no pictures" in capsys.readouterr().err

    assert run(home, "name", "--photos", photos) == 0
    assert "of 8 concepts" in capsys.readouterr().out
    names = suggested(home, bank)[0]
    assert names[TEXT].kind == "artefact" and 3 not in names
    for text, concept in {"a cat": CAT, "a watermark": TEXT, "a cup of coffee": COFFEE}.items():
        assert run(home, "search", text, "--json") == 0
        found = json.loads(capsys.readouterr().out)["concepts"]
        assert (found[0]["concept"], found[0]["label"], len(found)) == (concept, "tench", 6)

    (photos / "a.png").unlink()  # new words need no photo
    words = photos / "words.txt"
    words.write_text("# ours\r\n\r\nartefact: credit | copyright 2011\r\n", encoding="utf-16")
    assert run(home, "name", "first", "--words", words) == 0
    assert suggested(home, bank)[0][TEXT].name == "credit"
    assert run(home, "name") == 0  # which keeps those words
    assert suggested(home, bank)[0][TEXT].name == "credit"
    words.write_text("")
    assert run(home, "name", "--words", words) == 0
    assert suggested(home, bank)[0] == names


def test_suggestions_from_a_table_or_from_unrecorded_words_stay(home, bank, photos):
    store = Suggestions(home, "tiny", bank)
    store.folder.mkdir(parents=True)
    weld = {"name": "weld", "kind": "other", "confidence": 0.9}
    first = {"format_version": 1, "labelled_by": siglip.REPOSITORY, "classes": {0: {CAT: weld}}}
    (store.folder / "names.json").write_text(json.dumps(first))
    (photos / "t.csv").write_text("class_id,concept,name\n1,2,cup\n")
    assert run(home, "name", "--from", photos / "t.csv", "--labelled-by", "a test") == 0
    assert run(home, "name", "--photos", photos) == 0
    names = suggested(home, bank)
    assert (names[0][CAT].name, names[0][TEXT].kind) == ("weld", "artefact")
    assert {concept: each.name for concept, each in names[1].items()} == {2: "cup"}


@pytest.mark.parametrize("folder", ["biased/skin/test", "biased/xrays/test", "tiles/test"])
def test_images_that_the_vocabulary_does_not_cover_get_no_suggestion(data, home, tiny, folder):
    paths = sorted((data / folder).glob("*/*"))[:4]
    exemplars = [
        Exemplar(k, 1, "", str(path.relative_to(data)), None, None, 6 * k, 1.0)
        for k, path in enumerate(paths)
    ]
    bank = make_bank(home, tiny, "first", rank=4, exemplars=exemplars)
    assert run(home, "name", "--photos", data) == 0
    assert suggested(home, bank) == {} and Suggestions(home, "tiny", bank).embeddings()


def test_the_built_in_words_need_no_text_model(tmp_path):
    fresh, vocabulary = siglip.Siglip(Settings(home=tmp_path)), read_vocabulary()
    chooser = Chooser(fresh, vocabulary)
    for at in range(sum(len(word.descriptions) for word in vocabulary.objects)):
        chooser._parts(at, torch.ones(1, 768))
    fresh.texts([*ANY_TEXT, *vocabulary.scenes.values()])
    assert "_text" not in vars(fresh), "run python -m tokencx_worker.features.name.bundling"


def test_a_stopped_run_keeps_the_classes_that_it_has_seen(
    settings, tiny, bank, photos, loaded, monkeypatch
):
    def stop(event):
        if isinstance(event, Progress) and event.done:
            raise KeyboardInterrupt

    monkeypatch.setattr(banks, "_SAVE_EVERY_S", 0)
    find, events = photos_under(settings, [photos]), []
    with pytest.raises(KeyboardInterrupt):
        banks.name_bank(settings, tiny, bank, find=find, on_progress=stop)
    collage().resize((400, 100)).save(photos / "a.png")  # another photo under the same name
    banks.name_bank(settings, tiny, bank, find=find, on_progress=events.append)
    assert list(suggested(settings.home, bank)) == [0]
    assert any("400 x 100" in getattr(event, "reason", "") for event in events)
    assert any(isinstance(event, Notice) and event.text.endswith(": 1.") for event in events)


def test_a_job_names_from_stored_pictures_and_a_persons_name_stays(
    settings, tiny, bank, monkeypatch
):
    store = BankStore(settings.home)
    store.crops(bank, "index").write(0, [(collage(), bank.exemplars(0))], tiny)
    ConceptNames(settings.home).give("tiny", bank, 0, TEXT, "our stamp")
    with serving(settings) as client:
        post = lambda **more: client.post("/banks/tiny/suggestions", **more)  # noqa: E731
        assert_problem(post(params={"bank": "nope"}), 422, "invalid_option", "nope")
        assert_problem(post(json={"words": ["thing: a"]}), 422, "invalid_option", "artefact")
        url = submitted(post(json={"words": ["credit | copyright 2011"]}))
        client.delete(url)  # its own process would load SigLIP once more
        job = Jobs(settings.home).get(job_when(client, url)["id"])
        launch.naming(launch.Launch(settings, "tiny", [], None, ignore), job.read().task_options())
        concepts = explain(client, encode(collage()), target=0)["explanations"][0]["concepts"]
        listed = client.get("/banks/tiny/classes/0").json()["concepts"]
    for shown in (next(each for each in concepts if each["id"] == TEXT), listed[TEXT]):
        assert (shown["name"], shown["suggested_name"]) == ("our stamp", "credit")


def test_a_build_names_without_stored_pictures_and_asks_for_the_extra_first(
    settings, tmp_path, monkeypatch
):
    photos = class_photos(tmp_path / "classes", 1, 2)
    plan = BuildPlan(photos, "tiny", "mine", crops=False, suggest_names=True)
    with monkeypatch.context() as patch:
        patch.setattr("tokencx_worker.models.pretrained.find_spec", lambda name: None)
        with pytest.raises(InvalidSetting, match=r"\.\[siglip\]"):
            build_bank(settings, plan)
    stored = Suggestions(settings.home, "tiny", build_bank(settings, plan)).embeddings()
    assert np.linalg.norm(stored[0].concepts, axis=1) == pytest.approx([1] * 4)


@pytest.mark.parametrize(("text", "cause"), [("水印", "English"), ("very " * 80, "too long")])
def test_a_text_that_siglip_cannot_read_is_refused(loaded, text, cause):
    with pytest.raises(InvalidOption, match=cause):
        loaded.texts([text])
