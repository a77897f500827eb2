"""`tokencx.explain` on a module in memory, against the module's own outputs."""

import copy
import gc
import subprocess
import sys
import tempfile
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import tokencx
from tests.notebook.support import LABELS, PHOTO, own_probabilities, probabilities, small
from tests.notebook.support import transform_of as transform
from tests.worker.models.support import coloured, seeded
from tokencx.notebook import one_call
from tokencx_core.errors import InvalidOption, NotAnImage, UnsupportedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*a softmax is assumed")


@pytest.fixture(scope="module")
def vit():
    return small()


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_the_answer_is_the_modules_own_and_the_module_stays_as_it_was(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TOKENCX_HOME", str(tmp_path / "home"))
    model = small(kind)
    next(model.parameters()).requires_grad_(False)
    model.register_forward_hook(lambda *_: None)
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def state():
        parts = [(m.training, len(m._forward_hooks), *vars(m)) for m in model.modules()]
        return parts, [(p.requires_grad, p.grad, p.stride()) for p in model.parameters()]

    was, tensor = state(), transform(model)(PHOTO)
    with torch.inference_mode(), torch.autocast("cpu"):
        answer = tokencx.explain(model, tensor)

    assert state() == was
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not [*tmp_path.glob("tokencx*"), *tmp_path.glob("home")]
    np.testing.assert_allclose(probabilities(answer), own_probabilities(model, tensor), atol=1e-5)
    assert isinstance(answer, tokencx.Answer)
    assert answer.view == (0, 0, 32, 32)
    assert {p.label for p in answer.predictions} == set(LABELS)
    assert answer.explanations[0].saliency.max() == pytest.approx(1)
    assert answer._repr_png_().startswith(b"\x89PNG")
    assert "`Explainer.fit` makes a bank" in answer.warnings[0]


def test_every_form_of_a_photo_gives_the_same_answer(vit, tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    array, plain = np.asarray(PHOTO), to_tensor(PHOTO)
    mean, std = (torch.tensor(vit.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    forms = [PHOTO, str(path), path.read_bytes(), array, array / 255, array.transpose(2, 0, 1)]
    forms += [pil_to_tensor(PHOTO), plain, plain.double().requires_grad_(), (plain - mean) / std]
    expected = tokencx.explain(vit, path).explanations[0]

    for answer in tokencx.explain(vit, forms):
        assert (answer.image.width, answer.image.height) == PHOTO.size
        assert answer.explanations[0].logit == pytest.approx(expected.logit, abs=1e-5)
    assert len(tokencx.explain(vit, torch.stack([plain] * 9))) == 9
    assert tokencx.explain(vit, []) == []


def test_a_bright_photo_that_was_normalised_is_not_taken_for_a_plain_one(vit):
    tensor = transform(vit)(coloured((200, 210, 220), seed=1))
    assert tensor.min() >= 0

    found = probabilities(tokencx.explain(vit, tensor))

    np.testing.assert_allclose(found, own_probabilities(copy.deepcopy(vit), tensor), atol=1e-5)


def test_a_one_logit_model_explains_either_side():
    model = small("cnn", num_classes=1)
    tensor = transform(model)(PHOTO)
    with torch.no_grad():
        expected = float(model.eval()(tensor[None]).sigmoid())

    answer = tokencx.explain(
        model, tensor, labels=["fine", "cracked"], activation="sigmoid", top_k=2
    )

    found = {each.label: each.probability for each in answer.explanations}
    assert found == pytest.approx({"cracked": expected, "fine": 1 - expected}, abs=1e-5)
    assert all(each.saliency.any() for each in answer.explanations)


def test_a_model_of_transformers_brings_its_labels_and_takes_its_processor():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    config = hf.ResNetConfig(**sizes, id2label=dict(enumerate(LABELS)))
    model = seeded(hf.ResNetForImageClassification, config)
    processor = hf.ViTImageProcessor(size={"height": 48, "width": 32}, image_std=[0.2, 0.3, 0.4])
    inputs = processor(PHOTO, return_tensors="pt")
    expected = model(**inputs).logits[0].softmax(dim=0)

    (batched,) = tokencx.explain(model, inputs, processor=processor)
    answer = tokencx.explain(model, PHOTO, processor=processor, target="green")

    np.testing.assert_allclose(probabilities(batched), expected, atol=1e-4)
    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-2)
    assert answer.explanations[0].class_id == 1


def test_a_prepared_model_is_used_again_until_it_changes_or_goes():
    model = small()
    tensor = transform(model)(PHOTO)
    tokencx.explain(model, tensor)
    first = weakref.ref(one_call._prepared[model][1])
    tokencx.explain(model, tensor, top_k=2)
    assert one_call._prepared[model][1] is first()

    model.head.weight.data[1] *= -3
    found = probabilities(tokencx.explain(model, tensor))
    np.testing.assert_allclose(found, own_probabilities(model, tensor), atol=1e-5)

    last = weakref.ref(one_call._prepared[model][1])
    del model
    gc.collect()
    assert first() is last() is None


@pytest.mark.parametrize(
    ("image", "arguments", "kind", "words"),
    [
        (to_tensor(PHOTO) * 255, {}, NotAnImage, "the `mean` and `std`"),
        (torch.full((3, 8, 8), torch.nan), {}, NotAnImage, "nan"),
        (torch.zeros(5, 8, 8), {}, NotAnImage, "shape"),
        (None, {}, NotAnImage, "NoneType"),
        (PHOTO, {"traget": 1}, InvalidOption, "did you mean 'target'"),
        (PHOTO, {"target": "purple"}, InvalidOption, "no class 'purple'"),
        (PHOTO, {"labels": ["a", "b"]}, InvalidOption, "2 labels"),
        (PHOTO, {"mean": (124, 116, 104)}, InvalidOption, "'mean'"),
        (PHOTO, {"block": 7}, InvalidOption, "offers 1 to 2"),
    ],
)
def test_bad_input_is_refused_with_its_cause(vit, image, arguments, kind, words):
    with pytest.raises(kind, match=words):
        tokencx.explain(vit, image, **arguments)


def test_arguments_in_the_wrong_order_are_refused(vit):
    with pytest.raises(UnsupportedModel, match="no torch module"):
        tokencx.explain("photo.jpg", vit)


def test_what_had_to_be_assumed_is_a_warning_that_names_the_keyword():
    model = small(num_classes=5)
    del model.pretrained_cfg["label_names"]
    with pytest.warns(UserWarning, match="numbered: see labels="):
        tokencx.Explainer(model)


def test_a_module_of_ones_own_takes_its_preprocessing_as_keywords():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.Flatten(), nn.Linear(100, 3)
    model = seeded(nn.Sequential, *layers)
    tensor = (to_tensor(PHOTO.convert("L").resize((14, 14))) - 0.13) / 0.3

    with pytest.warns(UserWarning, match=r"input_size=\(14, 14\), .* crop=0 is assumed"):
        answer = tokencx.explain(model, tensor[0], input_size=14, mean=0.13, std=0.3)

    np.testing.assert_allclose(probabilities(answer), own_probabilities(model, tensor), atol=1e-5)


def test_importing_tokencx_loads_no_torch():
    program = "import sys; from tokencx import *; explain; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
