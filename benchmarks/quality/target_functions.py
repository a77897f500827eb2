"""Where the map points when `target=` is a function: a detection, a mask and a similarity."""

import argparse
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torchvision import transforms
from transformers import AutoImageProcessor, AutoModel, DetrForObjectDetection

import tokencx
from benchmarks.storing import store
from tokencx_core.catalog import IMAGENET

METHODS = "token_cx", "grad_cam"
METHOD = {
    "detection": "facebook/detr-resnet-50 on two validation photos side by side, 512 x 256 pixels. "
    "The target is the class logit of the most confident detection in each half. A hit is a peak "
    "inside that detection's own box.",
    "segmentation": "A linear head on the patch tokens of facebook/dinov2-small, fitted to 40 car "
    "photos and tried on 20 others. The target is a part's logit, summed over its predicted mask. "
    "A hit is a peak inside the dataset's mask of that part.",
    "similarity": "facebook/dinov2-small on two validation photos side by side. The target is the "
    "cosine similarity to a training photo of one of the two classes. A hit is a peak in the half "
    "of that class.",
}
_PARTS = 2, 3, 9  # glass, door and wheel
_NORMALIZE = transforms.ToTensor(), transforms.Normalize(**IMAGENET)

Trial = tuple[tokencx.Explainer, Image.Image, Any, np.ndarray]  # the last is where a hit lies


def side_by_side(data: Path, count: int, side: int) -> Iterator[tuple[Image.Image, list[Path]]]:
    draws, folders = random.Random(0), sorted((data / "val").glob("n*"))
    for _ in range(count):
        both, chosen = Image.new("RGB", (2 * side, side)), draws.sample(folders, 2)
        for at, folder in enumerate(chosen):
            photo = Image.open(draws.choice(sorted(folder.iterdir()))).convert("RGB")
            both.paste(photo.resize((side, side)), (at * side, 0))
        yield both, chosen


def detection(data: Path) -> Iterator[Trial]:
    name = "facebook/detr-resnet-50"
    model = DetrForObjectDetection.from_pretrained(name).eval()
    processor = AutoImageProcessor.from_pretrained(name, size={"height": 256, "width": 512})
    explainer, chosen = tokencx.Explainer(model, transform=processor), [0, 0]

    def class_logit(output: Any) -> Tensor:
        return output.logits[0, chosen[0], chosen[1]]

    for photo, _ in side_by_side(data, 14, 256):
        with torch.no_grad():
            found = model(processor(photo, return_tensors="pt").pixel_values)
        scores, classes = found.logits[0].softmax(-1)[:, :-1].max(-1)
        for is_right in (False, True):
            own = scores * ((found.pred_boxes[0, :, 0] > 0.5) == is_right)
            if own[query := int(own.argmax())] > 0.7:
                x, y, wide, tall = (
                    found.pred_boxes[0, query] * torch.tensor([512, 256] * 2)
                ).numpy()
                rows, columns = np.mgrid[:256, :512]
                chosen[:] = query, int(classes[query])
                inside = (abs(columns - x) <= wide / 2) & (abs(rows - y) <= tall / 2)
                yield explainer, photo, class_logit, inside


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = (
            AutoModel.from_pretrained("facebook/dinov2-small"),
            nn.Linear(384, 10),
        )

    def tokens(self, images: Tensor) -> Tensor:
        return self.body(images).last_hidden_state[:, 1:]

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.tokens(images)).mT.unflatten(2, (16, 16))


def segmentation(data: Path) -> Iterator[Trial]:
    model = Segmenter().eval()
    transform = transforms.Compose([transforms.Resize((224, 224)), *_NORMALIZE])
    paths = random.Random(0).sample(sorted((data / "cars/images").iterdir()), 60)
    photos = [Image.open(path).convert("RGB") for path in paths]
    masks = [Image.open(data / "cars/masks" / f"{path.stem}.png") for path in paths]
    with torch.no_grad():
        tokens = torch.cat([model.tokens(transform(photo)[None])[0] for photo in photos[:40]])
        cells = [np.asarray(mask.resize((16, 16), Image.Resampling.NEAREST)) for mask in masks[:40]]
        fitted = LogisticRegression(C=0.01, max_iter=60).fit(tokens, np.ravel(cells).astype(int))
        model.head.weight.zero_()[fitted.classes_] = torch.tensor(fitted.coef_).float()
        model.head.bias.fill_(-99)[fitted.classes_] = torch.tensor(fitted.intercept_).float()
    explainer, chosen = tokencx.Explainer(model, transform=transform), [0]

    def mask_logits(logits: Tensor) -> Tensor:
        return logits[chosen[0]][logits.argmax(dim=0) == chosen[0]].sum()

    for photo, mask in zip(photos[40:], masks[40:], strict=True):
        with torch.no_grad():
            predicted = model(transform(photo)[None])[0].argmax(dim=0)
        for chosen[0] in _PARTS:
            if (inside := np.asarray(mask) == chosen[0]).any() and (predicted == chosen[0]).any():
                yield explainer, photo, mask_logits, inside


def similarity(data: Path) -> Iterator[Trial]:
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    transform = transforms.Compose([transforms.Resize((168, 336)), *_NORMALIZE])
    square = transforms.Compose([transforms.Resize((224, 224)), *_NORMALIZE])
    explainer, other = tokencx.Explainer(model, transform=transform), torch.zeros(1, 384)

    def cosine(output: Any) -> Tensor:
        return torch.cosine_similarity(output.pooler_output, other)

    for photo, folders in side_by_side(data, 20, 168):
        for at, folder in enumerate(folders):
            reference = Image.open(min((data / "train" / folder.name).iterdir())).convert("RGB")
            with torch.no_grad():
                other[:] = model(square(reference)[None]).pooler_output
            yield explainer, photo, cosine, np.mgrid[:168, :336][1] // 168 == at


def main() -> None:
    tasks = {each.__name__: each for each in (detection, segmentation, similarity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--pictures", type=Path, help="Save each task's first sheets here.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.only:
        hits, areas = dict.fromkeys(METHODS, 0), []
        for explainer, photo, target, inside in tasks[name](options.data):
            areas.append(inside.mean())
            for method in METHODS:
                answer = explainer.explain(photo, target=target, method=method)
                heat = answer.on_photo(answer.explanations[0].saliency)
                hits[method] += int(heat.any() and inside.flat[heat.argmax()])
                if options.pictures and len(areas) < 3 and method == METHODS[0]:
                    answer.picture().save(options.pictures / f"{name}-{len(areas)}.png")
        found = {"method": METHOD[name], "trials": len(areas), "chance": round(np.mean(areas), 2)}
        for method, count in hits.items():
            interval = binomtest(count, len(areas)).proportion_ci(method="wilson")
            found[method] = {"hits": count, "interval_95": [round(end, 2) for end in interval]}
        print(name, found)
        store("target_functions", {name: found})


if __name__ == "__main__":
    main()
