"""Which model and bank answer when a request names neither, or only a bank."""

import json
import shutil

import pytest

from tests.api.support import (
    StuckQueue,
    assert_problem,
    encode,
    explain,
    listening,
    make_bank,
    picture,
    serving,
)
from tests.deploy.cluster import job_when, submitted
from tokencx import Client
from tokencx.cli import main
from tokencx.client.labels import default_model
from tokencx_api.app import create_app
from tokencx_bank_store import BankStore
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import InvalidBank
from tokencx_core.selection import choose_model, preferred_order
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus
from tokencx_worker.serving.embedded import EmbeddedQueue

ORIG, VIT, DEIT = "vit_b16_orig", "vit_b16", "deit_b16_distilled"
PHOTO = encode(picture())
NAMES = '{"format_version": 1, "names": {"0": "fin"}}'


def pointer(bank):
    return json.dumps({"format_version": 1, "bank": bank})


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def store(tmp_path):
    bundled = {f"{ORIG}/{name}/config.json": "" for name in ("imagenet", "starter", "starter-2")}
    write(tmp_path / "bundled", bundled | {f"{ORIG}/_active.json": pointer("imagenet")})
    return BankStore(tmp_path / "own", bundled=tmp_path / "bundled")


def defaults(store):
    return store.preferred_models(Settings()), store.active(ORIG)


def test_activating_another_models_bank_changes_no_default(store, tiny):
    make_bank(store.home, tiny.model_copy(update={"name": DEIT}), "mine")
    assert defaults(store) == ((ORIG, VIT, DEIT), "imagenet")


def test_the_migration_of_defaults_keeps_a_later_activation_and_the_users_own_order(tmp_path):
    earlier = {"format_version": 1, "first_models": [VIT], "banks": {ORIG: "starter-2"}}
    files = {"_defaults.json": json.dumps(earlier), f"{ORIG}/_active.json": pointer("starter")}
    write(tmp_path / "banks", files)
    store = BankStore(tmp_path)
    assert defaults(store) == ((VIT, ORIG, DEIT), "starter")
    assert store.preferred_models(Settings(models="a,b")) == ("a", "b")
    assert not (tmp_path / "banks/_defaults.json").exists()

    write(tmp_path / "banks", {"_defaults.json": '{"format_version": 2}'})
    with pytest.raises(InvalidBank, match="newer tokencx"):
        BankStore(tmp_path)


@pytest.mark.parametrize(
    ("state", "words"), [("loading", "Still loading first"), ("failed", "first could not be")]
)
def test_no_other_model_answers_for_the_preferred_one(settings, state, words):
    queue = StuckQueue(ModelStatus("first", state), ModelStatus("tiny", "ready", "cpu"))
    with serving(settings, queue) as client:
        assert_problem(client.post("/explain", content=PHOTO), 503, "not_ready", words)
        assert client.get("/readyz").is_success  # tiny answers those who name it
    assert not queue.asked


def test_a_default_model_that_cannot_be_fetched_gives_way_to_the_next():
    assert choose_model([ModelStatus(VIT, "failed"), ModelStatus(ORIG, "ready")], None) == ORIG


def test_nothing_answers_in_place_of_an_active_bank_that_was_deleted(settings, home, tiny):
    make_bank(home, tiny, "other")
    shutil.rmtree(make_bank(home, tiny, "active").folder)
    with serving(settings) as client:
        refused = client.post("/explain?target=0", content=PHOTO)
        assert_problem(refused, 422, "invalid_option", "'active', is gone")
        assert explain(client, PHOTO, bank="other", target=0)["explanations"][0]["bank"]


def test_an_api_takes_its_workers_order_unless_it_has_its_own():
    def order(*workers, **own):
        reports = [[ModelStatus(name, "ready") for name in names] for names in workers]
        return preferred_order(Settings(**own), reports)

    assert order([VIT, DEIT, ORIG]) == [VIT, DEIT, ORIG]
    assert order(["mine", ORIG]) == ["mine", ORIG]
    assert order(["mine"], [ORIG, VIT]) == order([ORIG, VIT], ["mine"]) == [ORIG, "mine", VIT]
    assert order(["mine", ORIG], models=ORIG) == [ORIG, "mine"]


@pytest.fixture
def two_models(settings, home, tiny):
    second = tiny.model_copy(update={"name": "second"})
    folder = shutil.copytree(home / "models/tiny", home / "models/second")
    (folder / "model.json").write_text(second.model_dump_json())
    for spec, name in ((tiny, "both"), (second, "both"), (second, "its-own")):
        make_bank(home, spec, name)
    return settings.model_copy(update={"models": ("tiny", "second")})


@pytest.mark.slow
def test_a_request_job_or_project_that_names_only_a_bank_goes_to_the_first_that_has_it(two_models):
    config = """<View><Image name="i" value="$image" tokencx_bank="its-own"/>
        <BrushLabels name="b" toName="i"><Label value="tench"/></BrushLabels></View>"""
    with serving(two_models) as client:
        assert explain(client, PHOTO, bank="both")["model"] == "tiny"
        assert explain(client, PHOTO, bank="its-own")["model"] == "second"
        for query in ("model=tiny&bank=its-own", "bank=none"):
            response = client.post(f"/explain?{query}", content=PHOTO)
            assert_problem(response, 422, "invalid_option", "tiny has no bank")
        job = submitted(client.post("/jobs?bank=its-own", files={"image": PHOTO}))
        assert job_when(client, job)["model"] == "second"
        setup = client.post("/label-studio/setup", json={"project": "1", "schema": config})
        assert setup.json()["model_version"].startswith("tokencx second its-own")


@pytest.mark.slow
def test_commands_and_adapters_follow_a_bank_to_its_model(
    two_models, tmp_path, monkeypatch, capsys
):
    (photo := tmp_path / "photo.png").write_bytes(PHOTO)
    monkeypatch.setenv("TOKENCX_HOME", str(two_models.home))
    monkeypatch.setenv("TOKENCX_MODELS", "tiny,second")
    with listening(create_app(two_models, EmbeddedQueue(two_models))) as port:
        url = f"127.0.0.1:{port}"
        for where in ([], ["--url", url]):
            assert main(["explain", str(photo), "--bank", "its-own", *where]) == 0
            assert json.loads(capsys.readouterr().out)["model"] == "second"
            flags = "--bank", "its-own", "--regions", "concepts", *where
            assert main(["label-studio", "config", "tench", *flags]) == 0
            assert "tench concept 2" in capsys.readouterr().out
        with Client(url) as client:
            assert [default_model(client, bank) for bank in (None, "its-own")] == ["tiny", "second"]


def test_the_published_bank_is_awaited_while_its_model_loads(settings):
    queue = StuckQueue(ModelStatus("tiny", "ready", "cpu"), ModelStatus(VIT, "loading"))
    with serving(settings, queue) as client:
        response = client.post("/explain?bank=published", content=PHOTO)
    assert_problem(response, 503, "not_ready", f"Still loading {VIT}")


def test_a_user_may_still_build_a_bank_named_imagenet_which_does_not_answer_unasked(tmp_path):
    store = BankStore(tmp_path)
    assert store.active(ORIG) == "imagenet" and not store.is_taken(ORIG, "imagenet")
    own = make_bank(tmp_path, BUILT_IN[ORIG], "imagenet", activate=False)
    assert store.active(ORIG) == "starter" and store.is_taken(ORIG, "imagenet")
    store.activate(BUILT_IN[ORIG], "imagenet")
    assert store.open(BUILT_IN[ORIG]).sha256 == own.sha256
