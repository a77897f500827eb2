import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from tests.api.support import assert_problem, encode, explain, make_bank, picture, serving
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_bank_store.suggestions import Embeddings, Suggestion, Suggestions
from tokencx_bank_store.text_embeddings import TextEmbeddings
from tokencx_core.tasks import BankRef

CONCEPT = "/banks/tiny/classes/tench/concepts/1"


@pytest.fixture
def client(settings, home, tiny):
    make_bank(home, tiny, "other")
    make_bank(home, tiny, "first")
    with serving(settings) as client:
        yield client


def names(client, target=0, **options):
    answer = explain(client, encode(picture()), target=target, **options)
    return {c["id"]: c["name"] for c in answer["explanations"][0]["concepts"] if c["name"]}


def test_a_name_shows_in_answers_and_the_class_until_it_is_taken_away(client):
    assert client.put(CONCEPT, json={"name": " <b>mains</b>\n手 "}).json()["id"] == 1
    assert names(client) == {1: "<b>mains</b> 手"}
    listed = client.get("/banks/tiny/classes/0").json()["concepts"]
    assert [concept["name"] for concept in listed] == [None, "<b>mains</b> 手", None]
    client.put(CONCEPT, json={"name": ""})
    assert names(client) == {}


@pytest.mark.slow
def test_a_name_belongs_to_one_class_of_one_bank(client, home, tiny):
    client.put(CONCEPT, json={"name": "hands"})
    assert names(client, target=1) == names(client, bank="other") == {}
    BankStore(home).verify(tiny, "first")
    shutil.rmtree(home / "banks/tiny/first")
    make_bank(home, tiny, "first", rank=2)
    assert names(client) == {}


def test_a_bundled_bank_is_named_without_being_written_to(settings, home, tiny, tmp_path):
    make_bank(home, tiny, "shipped")
    bundled = (home / "banks").rename(tmp_path / "bundled")
    before = sorted(bundled.rglob("*"))
    with serving(settings) as client:
        client.app.state.service.store = BankStore(home, bundled=bundled)
        client.put(CONCEPT, json={"name": "fins"})
        assert client.get("/banks/tiny/classes/0").json()["concepts"][1]["name"] == "fins"
    assert sorted(bundled.rglob("*")) == before


def test_bad_names_and_places_are_refused(client):
    assert_problem(client.put(CONCEPT, json={"name": "a\0"}), 422, "invalid_option", "control")
    assert_problem(client.put(CONCEPT, json={"name": "a" * 101}), 422, "invalid_option", "100")
    assert_problem(client.put(CONCEPT, content="hands"), 400, "malformed_request", "Content-Type")
    assert_problem(client.put(CONCEPT[:-1] + "3", json={"name": "a"}), 404, "not_found", "0 to 2")


def test_names_of_a_newer_format_give_a_warning_and_are_not_overwritten(client, home):
    client.put(CONCEPT, json={"name": "hands"})
    (path,) = home.glob("banks/tiny/_names/*/0.json")
    path.write_text('{"format_version": 2}')
    assert "newer tokencx" in explain(client, encode(picture()), target=0)["warnings"][0]
    assert_problem(client.put(CONCEPT, json={"name": "fins"}), 422, "invalid_bank")
    assert path.read_text() == '{"format_version": 2}'


@pytest.mark.slow
def test_processes_that_name_at_once_lose_nothing(home):
    store, bank = ConceptNames(home), BankRef("first", "ab" * 32, 60, 2)
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        for done in [pool.submit(store.give, "tiny", bank, 0, k, f"n{k}") for k in range(60)]:
            done.result()
    assert store.of("tiny", bank, 0) == {k: f"n{k}" for k in range(60)}


def test_a_bank_is_activated_over_http(client):
    banks = client.put("/banks/tiny/active", json={"bank": "other"}).json()["banks"]
    assert [bank["name"] for bank in banks if bank["active"]] == ["other"]
    answer = explain(client, encode(picture()), target=0)
    assert answer["explanations"][0]["bank"]["name"] == "other"
    assert_problem(client.put("/banks/tiny/active", json={"bank": "x"}), 422, "invalid_option")


def test_a_name_that_somebody_else_has_set_meanwhile_is_not_overwritten(client):
    assert client.put(CONCEPT, json={"name": "gills", "replaces": None}).json()["name"] == "gills"
    late = client.put(CONCEPT, json={"name": "fins", "replaces": None})
    assert_problem(late, 409, "name_changed", "gills")
    assert names(client) == {1: "gills"}
    assert client.put(CONCEPT, json={"name": "fins", "replaces": "gills"}).status_code == 200
    assert client.put(CONCEPT, json={"name": "eye"}).json()["previous_name"] == "fins"


def test_concepts_are_found_by_typed_names_then_suggestions_then_exemplars(client, home, tiny):
    def find(text):
        found = client.get("/banks/tiny/concepts", params={"q": text}).json()
        listed = [(c["class_id"], c["concept"], c["matched_by"]) for c in found["concepts"]]
        return listed, found["note"]

    client.put(CONCEPT, json={"name": "Rotary levers"})
    listed, note = find("a rotary lever")
    assert listed == [(0, 1, "name")] and "banks name" in note
    assert find("ever")[0] == []

    store = Suggestions(home, "tiny", BankStore(home).open(tiny))
    store.write_names({1: {0: Suggestion(name="watermark", kind="artefact", labelled_by="a test")}})
    known = TextEmbeddings(home).known
    rows = np.stack([known[text] for text in ("sky", "grass", "copyright text")])
    store.write_embeddings({0: Embeddings(rows, rows[0])})
    listed, note = find("Watermarks")
    assert listed[:2] == [(1, 0, "suggested_name"), (0, 2, "exemplars")] and note is None
    listed, note = find("levers")  # the server has no text model for other words
    assert listed == [(0, 1, "name")] and "Only names" in note
