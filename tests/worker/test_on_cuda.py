"""Serving, a build and an evaluation on a pretended card, and what a ruined card does."""

import json

import numpy as np
import pytest
import torch

from tests.api.support import assert_problem, encode, explain, make_bank, picture, saliency, serving
from tests.deploy.cluster import class_photos
from tokencx.cli import main
from tokencx_bank_store import BankStore
from tokencx_core.methods import METHODS
from tokencx_core.settings import Settings
from tokencx_worker.engine.concepts import interventions
from tokencx_worker.models.device import choose_device

pytest.importorskip("triton", reason="Triton is built for Linux only")
if torch.cuda.is_available():
    pytest.skip("benchmarks/gpu.py covers this on a GPU", allow_module_level=True)

from tests.pretend_cuda import MixedDevices, pretend_cuda, ruin_the_card

PHOTO = encode(picture())
ON_CARD = {"device": "auto", "max_batch": 1}


@pytest.mark.slow
def test_the_serving_path_keeps_its_devices_apart_and_agrees_with_the_cpu(settings, home, tiny):
    make_bank(home, tiny, "first")
    asked = [{"target": 0}, {"target": 1, "interventions": True}, {"target": [1, 5, 0]}]
    asked += [{"target": 0, "versus": 1, "contributions": True}, {"target": 1}]
    asked += [{"target": [0, 1], "versus": "runner-up"}, {"method": "grad_cam", "versus": 1}]
    asked += [{"method": name} for name, method in METHODS.items() if not method.samples]
    asked += [{"method": name} for name in ("smoothgrad", "lime")]
    with serving(settings) as client:
        expected = [explain(client, PHOTO, **options) for options in asked]
    with pretend_cuda() as card, serving(settings, **ON_CARD) as client:
        assert client.get("/models").json()["models"][0]["device"] == "cuda:0"
        replays = card.replays
        found = [explain(client, PHOTO, **options) for options in asked]
    assert card.replays == replays + 5
    for options, ours, right in zip(asked, found, expected, strict=True):
        np.testing.assert_allclose(saliency(ours), saliency(right), atol=0.15, err_msg=options)
    ours, right = (
        {c["id"]: c["contribution"] for c in answers[3]["explanations"][0]["concepts"]}
        for answers in (found, expected)
    )
    assert ours == pytest.approx(right, abs=0.05) and max(map(abs, right.values())) > 0.1


@pytest.mark.slow
def test_a_planted_mix_of_devices_is_caught(settings, monkeypatch):
    upsample = interventions.upsample
    monkeypatch.setattr(interventions, "upsample", lambda *both: upsample(*both).cpu())
    with pytest.raises(MixedDevices), pretend_cuda(), serving(settings, **ON_CARD) as client:
        client.post("/explain?interventions=true", content=PHOTO)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_builds_and_evaluations_run_on_a_card_and_record_their_precision(
    home, tiny, tmp_path, precision
):
    photos = str(class_photos(tmp_path / "photos", 2, 10))
    flags = "--model", "tiny", "--home", str(home), "--precision", precision
    few = "--photos", "1", "--metric", "all", "--steps", "3", "--groups", "3"
    methods = "--method", "token_cx:mine", "--method", "grad_cam", "--method", "rise:4"
    label_free = "--kind", "place", "--rank", "2"
    with pretend_cuda():
        assert main(["banks", "build", photos, "--name", "mine", *flags]) == 0
        assert main(["banks", "build", photos, "--name", "free", *label_free, *flags]) == 0
        assert (
            main(["evaluate", photos, "--out", str(tmp_path / "out"), *few, *methods, *flags]) == 0
        )
        out = "--out", str(tmp_path / "place"), "--seeds", "1", "--method", "plain"
        assert main(["evaluate", photos, *label_free, *out, *flags]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    records = [BankStore(home).open(tiny, name).config.provenance for name in ("mine", "free")]
    for record in [results, *records]:
        assert (record["device"][:4], record["precision"]) == ("cuda", precision)


def test_convolutions_round_to_tf32_only_when_fast():
    with pretend_cuda():
        for precision in ("fast", "auto", "exact"):
            choose_device(Settings(precision=precision))
            assert (torch.backends.cudnn.conv.fp32_precision == "tf32") == (precision == "fast")
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_a_lone_server_with_a_ruined_card_is_not_ready_and_says_why(settings, monkeypatch):
    with pretend_cuda(), serving(settings, **ON_CARD) as client:
        assert client.get("/readyz").status_code == 200
        ruin_the_card(monkeypatch)
        for response in (client.post("/explain?top_k=2", content=PHOTO), client.get("/readyz")):
            assert_problem(response, 503, "not_ready", "device-side assert")
