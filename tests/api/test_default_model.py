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
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import InvalidBank
from tokencx_core.selection import preferred_order
from tokencx_core.settings import Settings
from tokencx_core.tasks import BankRef, ModelStatus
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


def pulled(model):
    return {f"{model}/published/config.json": "", f"{model}/_active.json": pointer("published")}


def defaults(store):
    return store.preferred_models(Settings()), store.active(ORIG)


@pytest.mark.parametrize(
    ("traces", "models", "bank"),
    [
        ({}, (ORIG, VIT, DEIT), "imagenet"),
        ({f"{ORIG}/never-activated/config.json": ""}, (ORIG, VIT, DEIT), "imagenet"),
        (pulled(VIT) | pulled(DEIT), (VIT, DEIT, ORIG), "starter-2"),
        (pulled(DEIT), (DEIT, ORIG, VIT), "starter-2"),
        ({f"{ORIG}/_active.json": pointer("starter")}, (ORIG, VIT, DEIT), "starter"),
        ({f"{ORIG}/_names/starter-2.0123/0.json": NAMES}, (ORIG, VIT, DEIT), "starter-2"),
        ({f"{ORIG}/imagenet/config.json": ""}, (ORIG, VIT, DEIT), "starter-2"),
    ],
)
def test_a_home_keeps_what_answered_there_in_the_release(store, traces, models, bank):
    write(store.home / "banks", traces)
    assert defaults(store) == (models, bank)  # as it reads where nothing can be written
    store.settle_defaults()
    assert defaults(store) == (models, bank)
    assert store.preferred_models(Settings(models="a,b")) == ("a", "b")


def test_a_new_home_stays_new_whatever_happens_after_its_first_start(store):
    with serving(Settings(home=store.home), StuckQueue()):
        write(store.home / "banks", pulled(VIT) | pulled(DEIT))
        ConceptNames(store.home).give(ORIG, BankRef("starter-2", "0" * 64, 4, 9), 0, 0, "fin")
    store.settle_defaults()
    assert defaults(store) == ((ORIG, VIT, DEIT), "imagenet")

    write(store.home / "banks", {"_defaults.json": '{"format_version": 2}'})
    with pytest.raises(InvalidBank, match="newer tokencx"):
        defaults(store)


def test_activating_a_bank_does_not_make_a_home_look_old(store, tiny):
    make_bank(store.home, tiny, "mine")
    assert defaults(store) == ((ORIG, VIT, DEIT), "imagenet")


def test_a_published_model_comes_first_if_its_bank_is_activated_before_any_start(store, tiny):
    make_bank(store.home, tiny.model_copy(update={"name": DEIT}), "mine")
    assert defaults(store) == ((DEIT, ORIG, VIT), "imagenet")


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
    store.settle_defaults()
    assert store.active(ORIG) == "imagenet" and not store.is_taken(ORIG, "imagenet")
    own = make_bank(tmp_path, BUILT_IN[ORIG], "imagenet", activate=False)
    assert store.active(ORIG) == "starter-2" and store.is_taken(ORIG, "imagenet")
    store.activate(BUILT_IN[ORIG], "imagenet")
    assert store.open(BUILT_IN[ORIG]).sha256 == own.sha256
