"""Methods other than Token-CX, and a model that is no ViT, through the service."""

import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.api.support import (
    assert_problem,
    encode,
    explain,
    make_bank,
    picture,
    saliency,
    serving,
)
from tests.deploy.cluster import job_when, results, submitted
from tests.oracles import minmax, normalised
from tokencx.cli import main
from tokencx_core.catalog import BUILT_IN, model_folder
from tokencx_core.errors import DeadlinePassed
from tokencx_core.methods import METHODS
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.models.loading import load_network

PHOTO = picture(size=(80, 80))
DATA = encode(PHOTO)
ARGUMENTS = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)}
_AS_ADDED_BY_0_1 = {"repository": None, "block": 0, "stage": None}
CNN = BUILT_IN["resnet18"].model_copy(
    update={"name": "cnn", "input_size": 80, "architecture_args": ARGUMENTS} | _AS_ADDED_BY_0_1
)


@pytest.fixture(scope="module")
def both(home_template, tmp_path_factory, tiny):
    home = shutil.copytree(home_template, tmp_path_factory.mktemp("methods") / "home")
    make_bank(home, tiny, "first")
    (folder := model_folder(home, "cnn")).mkdir()
    (folder / "model.json").write_text(CNN.model_dump_json())
    save_file(seeded_network("resnet18", **ARGUMENTS).state_dict(), folder / "model.safetensors")
    return Settings.model_construct(home=home, models=("tiny", "cnn"), device="cpu")


@pytest.fixture(scope="module")
def client(both):
    with serving(both) as client:
        yield client


@pytest.mark.slow
def test_each_method_answers_on_the_models_that_it_lists(client):
    listed = client.get("/methods").json()["methods"]
    only_vit = [method["name"] for method in listed if method["models"] == ["tiny"]]
    assert (len(listed), only_vit) == (16, ["token_cx", "rollout", "attn_lrp", "res_lrp"])
    for method in listed:
        name, model = method["name"], method["models"][-1]
        answer = explain(client, DATA, method=name, model=model)
        found, (explanation,) = saliency(answer), answer["explanations"]
        assert found.shape == (answer["grid"]["rows"], answer["grid"]["columns"]), name
        assert (found.min(), found.max()) == (0, 0 if "is zero" in str(answer["warnings"]) else 1)
        assert (answer["method"], bool(explanation["concepts"])) == (name, method["concepts"])


def test_each_class_gets_its_own_gradient(client, both):
    answer = explain(client, DATA, method="saliency", model="cnn", top_k=2)
    image = normalised(PHOTO, CNN.mean, CNN.std).requires_grad_()
    logits = load_network(both.home, CNN)(image)[0]
    for explanation, target in zip(answer["explanations"], logits.topk(2).indices, strict=True):
        (gradient,) = torch.autograd.grad(logits[target], image, retain_graph=True)
        assert (explanation["class_id"], explanation["concept_source"]) == (target, None)
        expected = minmax(gradient.abs().sum((0, 1)))
        np.testing.assert_allclose(explanation["saliency"], expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["png", "coco", "label_studio"])
def test_a_pixel_map_is_drawn_and_exported(client, kind):
    response = client.post("/explain", content=DATA, params={"method": "attn_lrp", "format": kind})
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "cnn"}, "grad_cam"),
        ({"model": "cnn", "method": "rollout"}, "needs a plain ViT"),
        ({"method": "grad_cam", "interventions": True}, "'interventions'"),
    ],
)
def test_what_does_not_fit_is_a_bad_option(client, options, words):
    response = client.post("/explain", content=DATA, params=options)
    assert_problem(response, 422, "invalid_option", words)


def test_a_model_without_concepts_gets_no_bank(client, both, capsys):
    response = client.post("/banks/cnn/builds", json={"folder": "photos", "name": "mine"})
    assert_problem(response, 422, "invalid_option", "models set cnn --concepts")
    flags = ["--model", "cnn", "--name", "mine", "--home", str(both.home)]
    assert main(["banks", "build", "photos", *flags]) == 1
    assert "models set cnn --concepts" in capsys.readouterr().err


@pytest.mark.slow
def test_a_method_too_slow_for_the_deadline_points_to_jobs(client, monkeypatch):
    dear = type(METHODS["lime"])("lime", "", passes=1e9, samples=4)
    monkeypatch.setitem(METHODS, "lime", dear)
    response = client.post("/explain", content=DATA, params={"method": "lime"})
    assert_problem(response, 422, "too_slow", "POST /jobs")
    job = submitted(client.post("/jobs", files={"image": DATA}, data={"method": "lime"}))
    job_when(client, job)
    (result,) = results(client, job)
    assert result["method"] == "lime" and result["explanations"][0]["concepts"] == []


def test_a_method_stops_between_passes_once_it_is_late(both, monkeypatch):
    explainer, passes, real = BatchExplainer(both), [], Backbone.logits
    explainer.models.load()
    now = time.time()
    monkeypatch.setattr(Backbone, "logits", lambda *given: passes.append(1) or real(*given))
    monkeypatch.setattr(time, "time", lambda: now + 1e6 * len(passes))
    (error,) = explainer.run([Task(np.array(PHOTO), "tiny", method="rise", deadline=now + 3.5e6)])
    assert isinstance(error, DeadlinePassed) and len(passes) == 4
