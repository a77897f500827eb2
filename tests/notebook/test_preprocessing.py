"""Photos, tensors and the user's own transform. The module's recorded input is the oracle."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import tokencx
from tests.notebook.support import (
    KNOWN,
    LABELS,
    PHOTO,
    SAID,
    SQUARE,
    as_input,
    by_colour,
    cnn,
    own_probabilities,
    probabilities,
    small,
)
from tests.worker.models.support import coloured, seeded
from tokencx_core.errors import InvalidOption, NotAnImage

pytestmark = pytest.mark.filterwarnings("ignore:.*a softmax is assumed")

HALF = [0.5] * 3
NORMALISED = v1.ToTensor(), v1.Normalize(HALF, HALF)


def recording(model):
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    return seen


def test_every_form_of_a_photo_gives_the_same_answer(tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    array, plain, vit = np.asarray(PHOTO), to_tensor(PHOTO), small()
    forms = [PHOTO, str(path), path.read_bytes(), array, array / 255, array.transpose(2, 0, 1)]
    forms += [pil_to_tensor(PHOTO), plain, plain.double().requires_grad_(), plain * 255]
    forms += [PHOTO.convert("RGBA")]
    expected = tokencx.explain(vit, path).explanations[0]

    for answer in tokencx.explain(vit, forms, preprocessed=False):
        assert (answer.image.width, answer.image.height) == PHOTO.size
        assert answer.explanations[0].logit == pytest.approx(expected.logit, abs=1e-5)
    assert answer._repr_png_().startswith(b"\x89PNG")
    assert "Explainer.fit" in answer.warnings[0]
    assert answer.regions()[0].mask.to_array().shape == PHOTO.size[::-1]
    assert len(tokencx.explain(vit, torch.stack([as_input(SQUARE)] * 9))) == 9
    assert tokencx.explain(vit, []) == []


@pytest.mark.parametrize("channels", [1, 3])
def test_a_float_tensor_reaches_the_module_unchanged_at_any_size_and_range(channels):
    seen = recording(model := cnn(channels))
    tensor = torch.randn(channels, 40, 56, generator=torch.Generator().manual_seed(0)) / 4
    tensor[:, 5:8, 5:8] = 6  # far above what the mean and the std make of white

    answer = tokencx.explain(model, tensor, **KNOWN, **SAID)

    assert all(torch.equal(each[0], tensor) for each in seen)
    assert answer.view == (0, 0, 56, 40)


@pytest.mark.parametrize("scale", [1, 255])
def test_a_tensor_that_could_be_a_photo_is_refused_until_a_keyword_settles_it(scale):
    model, tensor = cnn(), to_tensor(SQUARE) * scale

    with pytest.raises(InvalidOption, match=rf"from 0 to {scale},.*mean.*preprocessed=True"):
        tokencx.explain(model, tensor, **KNOWN, **SAID)
    as_it_is, as_photo = (
        probabilities(tokencx.explain(model, tensor, preprocessed=each, **KNOWN, **SAID))
        for each in (True, False)
    )

    np.testing.assert_allclose(as_it_is, own_probabilities(model, tensor), atol=1e-5)
    np.testing.assert_allclose(as_photo, own_probabilities(model, as_input(SQUARE)), atol=1e-5)


def test_a_normalized_page_whose_values_all_stay_above_0_is_not_normalized_again():
    page = Image.new("RGB", (32, 32), (245, 245, 245))
    page.paste((160, 160, 160), (4, 4, 28, 28))
    model, tensor = cnn(), as_input(page)

    with pytest.raises(InvalidOption, match="preprocessed=True"):
        tokencx.explain(model, tensor, **KNOWN, **SAID)
    answer = tokencx.explain(model, tensor, **KNOWN)

    np.testing.assert_allclose(probabilities(answer), own_probabilities(model, tensor), atol=1e-5)


def test_the_config_of_a_timm_model_is_not_applied_to_a_tensor():
    model, small_input = small("cnn"), as_input(PHOTO.resize((24, 24)))

    answer = tokencx.explain(model, small_input)

    expected = own_probabilities(model, small_input)
    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-5)
    with pytest.raises(InvalidOption, match="not yet normalized with the mean"):
        tokencx.explain(model, to_tensor(SQUARE))


def test_a_tiny_object_that_decides_the_class_gets_a_region():
    model, photo = by_colour(), Image.new("RGB", (2000, 1500))
    model[4] = nn.AdaptiveMaxPool2d(1)
    for weight in model.requires_grad_(False).parameters():  # so that no channel is always 0
        weight += 0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    photo.paste((255, 0, 0), (350, 1100, 380, 1130))

    answer = tokencx.explain(model, photo, **KNOWN, **SAID | {"input_size": 448})

    (region,) = answer.regions()
    assert region.mask.to_array()[1115, 365]
    assert region.mask.area < 100 * 100


def test_a_loader_gives_an_answer_for_each_photo_that_its_sampler_picks():
    tensors = [as_input(coloured((90 + 40 * at, 90, 150), at)) for at in range(4)]
    loader = DataLoader([(each, 0) for each in tensors], batch_size=2, sampler=[3, 0, 1])

    answers = tokencx.explain(model := cnn(), loader, **KNOWN)

    expected = [own_probabilities(model, tensors[at]) for at in (3, 0, 1)]
    np.testing.assert_allclose([*map(probabilities, answers)], expected, atol=1e-6)


def letterbox(image):
    return ImageOps.pad(image, (64, 64), Image.Resampling.BILINEAR)


def processor():
    import transformers as hf

    crop = {"do_center_crop": True, "crop_size": {"height": 64, "width": 64}}
    return hf.BitImageProcessor(size={"shortest_edge": 72}, **crop)


# Each transform, and what it keeps of a photo of 300 x 200 pixels.
TRANSFORMS = {
    "squash": (lambda: v1.Compose([v1.Resize((64, 48)), *NORMALISED]), (0, 0, 300, 200)),
    "crop": (
        lambda: v1.Compose([v1.Resize(80), v1.CenterCrop(64), *NORMALISED]),
        (70, 20, 230, 180),
    ),
    "no crop": (lambda: v1.Compose([v1.Resize(48), *NORMALISED]), (0, 0, 300, 200)),
    "off center": (
        lambda: lambda image: as_input(image.crop((60, 0, 300, 180)).resize((64, 64))),
        (60, 0, 300, 180),
    ),
    "letterbox": (lambda: v1.Compose([letterbox, *NORMALISED]), (0, 0, 300, 200)),
    "v2, for tensors": (
        lambda: v2.Compose([v2.Resize((64, 64)), v2.ToDtype(torch.float32, scale=True)]),
        (0, 0, 300, 200),
    ),
    "timm": (
        lambda: timm.data.create_transform(64, crop_pct=0.8, interpolation="bicubic"),
        (70, 20, 230, 180),
    ),
    "transformers": (processor, (61.1, 11.1, 238.9, 188.9)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_run_as_it_is_and_the_maps_lie_on_the_photo(name):
    make, view = TRANSFORMS[name]
    transform, seen = make(), recording(model := by_colour())
    photo = Image.new("RGB", (300, 200), (0, 0, 60))
    photo.paste((255, 0, 0), (180, 40, 204, 64))
    given = pil_to_tensor(photo) if "tensors" in name else photo
    expected = transform(given)
    expected = torch.as_tensor(expected["pixel_values"][0]) if name == "transformers" else expected

    answer = tokencx.explain(
        model, photo, transform=transform, target="red", method="grad_cam", **KNOWN
    )

    assert torch.equal(seen[-1][0], expected)
    assert answer.view == pytest.approx(view, abs=1)
    heat = answer.on_photo(answer.explanations[0].saliency)
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert (column, row) == pytest.approx((192, 52), abs=20)
    assert answer.regions()[0].mask.to_array()[52, 192]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([v1.RandomHorizontalFlip(), *NORMALISED], "is random"),
        ([ImageOps.mirror, *NORMALISED], "flips, turns"),
        ([v1.Resize(32)], "returns a Image"),
    ],
)
def test_a_transform_whose_maps_cannot_be_placed_is_refused(steps, words):
    with pytest.raises(InvalidOption, match=words):
        tokencx.explain(cnn(), PHOTO, transform=v1.Compose(steps), **KNOWN)


@pytest.mark.parametrize("makes_grey", [True, False])
def test_a_grey_model_gets_a_grey_photo(makes_grey):
    steps = v1.Resize((32, 32)), v1.ToTensor(), v1.Normalize(0.4, 0.2)
    transform = v1.Compose([v1.Grayscale(), *steps][not makes_grey :])
    seen = recording(model := cnn(1))

    tokencx.explain(model, PHOTO, processor=transform, **KNOWN)

    assert torch.equal(seen[-1][0], transform(PHOTO.convert("L")))


def test_a_module_may_do_its_own_preprocessing():
    model = nn.Sequential(ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=32), cnn())

    answer = tokencx.explain(model, SQUARE, **KNOWN, **SAID | {"mean": 0, "std": 1})

    expected = own_probabilities(model, to_tensor(SQUARE))
    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-5)


def test_a_photo_is_refused_where_nothing_gives_the_preprocessing():
    with pytest.raises(InvalidOption, match="transform= of its validation, or mean=, std=, crop="):
        tokencx.explain(cnn(), PHOTO, input_size=32, **KNOWN)


@pytest.mark.parametrize("way", ["num_classes", "assigned", "wrapped"])
def test_a_model_with_a_new_head_does_not_inherit_the_crop_of_its_pretraining(way):
    model = timm.create_model("test_resnet", num_classes={"num_classes": 3, "wrapped": 0}.get(way))
    if way == "assigned":
        assert tokencx.explain(model, PHOTO).view[0] > 0
        model.fc = nn.Linear(model.num_features, 3)
    elif way == "wrapped":
        model = nn.Sequential(model, nn.Linear(model.num_features, 3))

    with pytest.warns(UserWarning, match="new head.*whole photo.*transform="):
        answer = tokencx.explain(model, PHOTO, **KNOWN)

    assert answer.view == (0, 0, *PHOTO.size)
    assert "new head" in answer.warnings[0]


def test_a_model_of_transformers_brings_its_labels_and_its_processor(tmp_path):
    import transformers as hf

    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    config = hf.ResNetConfig(**sizes, id2label=dict(enumerate(LABELS)))
    seeded(hf.ResNetForImageClassification, config).save_pretrained(tmp_path)
    (own := processor()).save_pretrained(tmp_path)
    model = hf.ResNetForImageClassification.from_pretrained(tmp_path)
    tuned = type(model).from_pretrained(tmp_path, num_labels=2, ignore_mismatched_sizes=True)
    inputs = own(PHOTO, return_tensors="pt")
    expected = model(**inputs).logits[0].detach().softmax(dim=0)

    (batched,) = tokencx.explain(model, inputs)
    answer = tokencx.explain(model, PHOTO, target="green")

    np.testing.assert_allclose(probabilities(batched), expected, atol=1e-5)
    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-2)
    assert answer.view[0] > 0
    with pytest.warns(UserWarning, match="new head"):
        assert tokencx.explain(tuned, PHOTO).view[0] == 0


@pytest.mark.parametrize(
    ("image", "keywords", "kind", "words"),
    [
        (torch.full((3, 8, 8), torch.nan), {}, NotAnImage, "nan"),
        (torch.zeros(5, 8, 8), {}, NotAnImage, "shape"),
        (None, {}, NotAnImage, "NoneType"),
        (-to_tensor(PHOTO), {"preprocessed": False}, NotAnImage, "no photo from 0 to 1"),
        (PHOTO, {"mean": (124, 116, 104)}, InvalidOption, "by 255"),
        (PHOTO, {"transform": to_tensor}, InvalidOption, "either transform= or input_size="),
    ],
)
def test_bad_input_is_refused_with_its_cause(image, keywords, kind, words):
    with pytest.raises(kind, match=words):
        tokencx.explain(cnn(), image, **KNOWN | SAID | keywords)
