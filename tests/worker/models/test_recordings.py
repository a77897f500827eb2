"""Networks of no known family, recorded. Their own forward pass and autograd are the oracle."""

import json
import sys

import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision import models as tv
from torchvision import transforms
from torchvision.models.regnet import BlockParams

from tests.worker.models.support import add, assert_same, images, refusal, seeded
from tests.worker.models.test_heads import command, varied
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.errors import UnsupportedModel
from tokencx_core.images import Photo, model_input
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks.recorded import function_named
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.loaded import load_model
from tokencx_worker.models.loading import assemble
from tokencx_worker.models.modules import convert_module

SMALL = Choices(input_size=(32, 32))


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 6, 3)
        self.fc1, self.fc2 = nn.Linear(6 * 12 * 12, 9), nn.Linear(9, 3)

    def forward(self, x):
        x = functional.max_pool2d(self.conv2(self.conv1(x).relu_()).relu_(), 2)
        return functional.log_softmax(self.fc2(self.fc1(x.view(x.size(0), -1)).relu()), dim=1)


class Habits(nn.Module):
    """Works in place, on views too, squeezes the batch, and hides its gradient."""

    def __init__(self):
        super().__init__()
        self.normalise = transforms.Normalize([0.1, 0.2, 0.3], [0.5] * 3)
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.SiLU(inplace=True))
        self.inner, self.out = nn.Conv2d(6, 6, 3, padding=1), nn.Linear(6, 1)

    def forward(self, x):
        with torch.no_grad():
            x = self.stem(self.normalise(x))
        skip, x = x, self.inner(x.detach())
        x[:, :2] *= 3
        x += skip
        return self.out(functional.adaptive_max_pool2d(x, 1).squeeze()).squeeze(-1).sigmoid()


def stored(model):
    return assemble(ModelSpec.model_validate_json(model.spec.model_dump_json()), model.weights)


def test_a_tutorials_grey_network_is_recorded():
    model = convert_module("own", theirs := seeded(Digits), Choices(input_size=(28, 28)))

    grey = images(model.spec, 5)[:, :1]
    found = stored(model)(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(found.log_softmax(dim=1), theirs(grey), atol=1e-4, rtol=0)
    assert (model.spec.size, model.spec.has_concepts) == ((28, 28), True)


def test_a_record_follows_careless_code_at_any_batch_size():
    theirs = Habits().eval()
    model = convert_module("own", theirs, SMALL)

    for count in 1, 4:
        found = stored(model)(given := images(model.spec, count).requires_grad_())
        torch.testing.assert_close(found.sigmoid().flatten(), theirs(given).flatten())
        assert torch.autograd.grad(found.sum(), given)[0].any()
    assert model.spec.activation == "sigmoid"


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda x: functional.dropout(x), "is random"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export"),
        (lambda x: x[..., None], "one row of logits"),
    ],
)
def test_what_no_record_can_follow_is_refused(hook, cause):
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(64, 30))
    module.register_forward_hook(lambda _, __, outputs: hook(outputs))

    with pytest.raises(UnsupportedModel, match=cause):
        convert_module("own", module, SMALL)


@pytest.mark.parametrize("name", ["from_file.default", "__class__.mro", "os.system.x"])
def test_a_description_can_name_only_torchs_operators(name):
    with pytest.raises((RuntimeError, AttributeError, ValueError)):
        function_named(name)


@pytest.mark.slow
def test_torchvisions_regnet_with_its_own_head_has_banks_probes_and_tests(tmp_path):
    blocks = BlockParams([1, 2, 1, 1], [8, 16, 16, 24], [4, 8, 8, 8], [1.0] * 4, [2] * 4, 0.25)
    theirs = seeded(tv.RegNet, blocks, stem_width=8)
    theirs.fc = seeded(nn.Sequential, nn.Linear(24, 9), nn.ReLU(), nn.Linear(9, 2))
    torch.save({f"net.{k}": v for k, v in theirs.state_dict().items()}, tmp_path / "w.pt")

    assert_same(theirs, *add(tmp_path, tmp_path / "w.pt", "--input-size", 64))

    photos = varied(tmp_path / "p", "class 0", "class 1")
    command(tmp_path, "banks", "build", photos, "--model", "own", "--name", "b", "--activate")
    command(tmp_path, "models", "probe", "own", photos, "--name", "probed")
    model = load_model(Settings(home=tmp_path, device="cpu"), find_model(tmp_path, "probed"))
    assert model.spec.stage.layer in Layers(model.backbone, model.spec).choose()


@pytest.mark.slow
def test_another_of_transformers_classifiers_sees_photos_as_its_processor_makes_them(
    tmp_path, capsys, monkeypatch
):
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2}
    config = hf.MobileViTConfig(**sizes, image_size=64, num_labels=3)
    (theirs := seeded(hf.MobileViTForImageClassification, config)).save_pretrained(tmp_path / "s")
    processor = hf.MobileViTImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)
    processor.save_pretrained(tmp_path / "s")
    photo = Image.fromarray(seeded_pixels(1, (64, 64))[0].numpy())

    spec, ours = add(tmp_path, tmp_path / "s")

    found = ours.logits(ours.normalise(torch.tensor(model_input(Photo(photo, 64, 64), spec)))[None])
    expected = theirs(**processor(photo, return_tensors="pt")).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert "cannot follow" not in capsys.readouterr().err
    path = tmp_path / "s" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"qkv_bias": False}))
    assert "disagree" in refusal(capsys, tmp_path, "add", "x", "--from", tmp_path / "s")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refusal(capsys, tmp_path, "add", "x", "--from", path)
