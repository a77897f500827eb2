"""A head for CLIP's or SigLIP's image tower, made from the labels' texts.

    logits = exp(logit_scale) * unit(image) . unit(text) + logit_bias

The texts are embedded once, here, so the stored model needs neither tokenizer nor text tower.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_core.classes import named_classes
from tokencx_core.datasets.class_names import is_heading
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_worker.models.checkpoint import Checkpoint, Choices
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.parts import listed, plainly_named, prefixes_of
from tokencx_worker.models.pretrained import is_spelt_in_bytes, require_siglip, transformers_model

PROMPT = "a photo of a {}."

_TEXT = r"(text_model|text_projection)\..+|logit_(scale|bias)"
_PROJECTION = "visual_projection.weight"
_TEXTS_AT_ONCE = 64
_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel"}


@dataclass(frozen=True)
class TextHead:
    projection: Tensor | None  # CLIP's: [embedding, channels]
    weight: Tensor  # [labels, embedding]
    bias: Tensor  # [labels]

    def placed(self, layout: Layout) -> dict[str, Tensor]:
        """Completes a bare layout, and gives the head's part of the state dict."""
        labels, width = self.weight.shape
        layers: list[list[Any]] = [["unit_length"], ["linear", width, labels]]
        tensors = {}
        if self.projection is not None:
            layers.insert(0, ["linear", self.projection.shape[1], width])
            tensors = {"head.0.weight": self.projection.float(), "head.0.bias": torch.zeros(width)}
        layout.arguments |= {"num_classes": labels, "head_layers": layers}
        last = f"head.{len(layers) - 1}"
        return tensors | {f"{last}.weight": self.weight, f"{last}.bias": self.bias}


def require_transformers() -> None:
    require_siglip("Labels become a head through")


def without_text(
    checkpoint: Checkpoint, choices: Choices
) -> tuple[Checkpoint, Choices, TextHead | None]:
    """The image side alone; and, if there are labels and no trained head, a head for them."""
    weights = plainly_named(checkpoint.weights, choices.ignore)
    prefixes = prefixes_of(weights, r"text_model\.embeddings\.token_embedding\.weight")
    prefix = re.escape(prefixes[0] if prefixes else "")
    text = {name for name in weights if prefixes and re.fullmatch(f"{prefix}({_TEXT})", name)}
    own = re.compile(rf"{prefix}(vision_model\..+|{_PROJECTION}|{_TEXT})")
    is_bare = bool(text) and all(map(own.fullmatch, weights))
    if choices.prompts and not (is_bare and choices.labels):
        raise InvalidOption(
            f"{option('prompt')} needs {option('labels')}, and a whole CLIP or SigLIP without a "
            "trained head; give those, or leave it out."
        )
    if not text:
        return checkpoint, choices, None
    notes, head, config = ["The text tower is left out."], None, checkpoint.config
    if is_bare and choices.labels:
        both = {name.removeprefix(prefixes[0]): tensor for name, tensor in weights.items()}
        labels, notes = _without_heading(choices.labels)
        head, more = _head(replace(checkpoint, weights=both), labels, choices)
        notes, choices = notes + more, replace(choices, labels=labels)
        config = config | {"problem_type": "single_label_classification"}
        text.add(prefixes[0] + _PROJECTION)
    elif is_bare:
        notes = [
            f"The text tower is left out. For a zero-shot classifier, give {option('labels')}."
        ]
    kept = {name: tensor for name, tensor in weights.items() if name not in text}
    image = replace(checkpoint, weights=kept, config=config, notes=(*checkpoint.notes, *notes))
    return image, replace(choices, ignore=()), head


def _without_heading(labels: Sequence[str]) -> tuple[Sequence[str], list[str]]:
    if labels[1:] and is_heading(labels[0]) and not labels[0].isdecimal():
        return labels[1:], [f"{labels[0]!r} is taken for a header. If it is a class, move it down."]
    return labels, []


def _head(
    checkpoint: Checkpoint, labels: Sequence[str], choices: Choices
) -> tuple[TextHead, list[str]]:
    weights, prompts = checkpoint.weights, choices.prompts or [PROMPT]
    is_siglip = "logit_bias" in weights
    if wrong := [prompt for prompt in prompts if "{}" not in prompt]:
        raise InvalidOption(
            f"{option('prompt')} {wrong[0][:80]!r} has no place for the label; write {{}}."
        )
    if choices.activation == "regression" or choices.pooling or choices.head_activation:
        raise InvalidOption(
            "A zero-shot model compares a photo with texts as it was trained to; leave out "
            f"{option('pooling')}, {option('head_activation')} and "
            f"{option('activation', 'regression')}."
        )
    if not is_siglip and (len(labels) < 2 or choices.activation == "sigmoid"):
        raise InvalidOption(
            "CLIP only weighs labels against each other; give two or more and no "
            f"{option('activation')}, or use SigLIP."
        )
    words = [info.label.replace("_", " ") for info in named_classes(tuple(labels))]
    texts = [prompt.replace("{}", word) for word in words for prompt in prompts]
    model, tokenizer = _load(checkpoint)
    tokens = _tokenised(tokenizer, texts, model.config.text_config.max_position_embeddings)
    notes = [
        f"Each label's text is {listed(map(repr, prompts))}, as in {texts[0]!r}: see "
        f"{option('prompt')}.",
        *_alike(labels, tokens.view(len(labels), -1)),
        *_spelt_in_bytes(tokenizer, texts, tokens),
    ]
    if not labels[1:]:
        notes.append("There is one label. Maps are better with two or more; write one a line.")
    elif is_siglip and not choices.activation:
        notes.append(
            "A softmax chooses among the labels. For SigLIP's own probability of each label, "
            f"which is often low, give {option('activation', 'sigmoid')}."
        )
    # CLIP is causal and reads its end token, so its padding changes nothing. SigLIP's does.
    tokens = tokens if is_siglip else tokens[:, : _longest(tokens)]
    with torch.no_grad():
        parts = [model.get_text_features(part) for part in tokens.split(_TEXTS_AT_ONCE)]
    embedded = normalize(torch.cat([getattr(part, "pooler_output", part) for part in parts]))
    means = normalize(embedded.unflatten(0, (len(labels), -1)).mean(dim=1))
    bias = torch.full((len(labels),), float(weights.get("logit_bias", 0)))
    weight = means * weights["logit_scale"].float().exp()
    return TextHead(weights.get(_PROJECTION), weight, bias), notes


def _load(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """transformers' own model, on the checkpoint's tensors, and the tokenizer beside them."""
    require_transformers()
    import transformers

    config: Mapping[str, Any] = checkpoint.config
    saved = ("tokenizer.json", "spiece.model", "vocab.json")
    folder = checkpoint.folder
    if config.get("model_type") not in _CLASSES or not (
        folder and any((folder / name).is_file() for name in saved)
    ):
        raise UnsupportedModel(
            "The labels' texts need the model's config.json and its tokenizer; call "
            "save_pretrained() of the model and of its processor with one folder, and add that."
        )
    model = transformers_model(_CLASSES[config["model_type"]], checkpoint)
    return model, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _tokenised(tokenizer: Any, texts: Sequence[str], length: int) -> Tensor:
    """[texts, length]. Both families were trained on lower case."""
    rows = tokenizer([text.lower() for text in texts], padding="max_length", max_length=length)
    for text, row in zip(texts, rows.input_ids, strict=True):
        if len(row) > length:
            raise InvalidOption(
                f"{text[:80]!r} has {len(row)} tokens, and the model reads {length}; shorten it."
            )
        if tokenizer.unk_token_id != tokenizer.eos_token_id and tokenizer.unk_token_id in row:
            raise InvalidOption(
                f"The model's vocabulary lacks letters of {text[:80]!r}; write it in English, or "
                "use a multilingual model such as google/siglip2-base-patch16-224."
            )
    return torch.tensor(rows.input_ids)


def _spelt_in_bytes(tokenizer: Any, texts: Sequence[str], tokens: Tensor) -> list[str]:
    pieces = map(tokenizer.convert_ids_to_tokens, tokens.tolist())
    if odd := [text for text, own in zip(texts, pieces, strict=True) if is_spelt_in_bytes(own)]:
        return [
            f"The model's vocabulary lacks letters of {listed(map(repr, odd))}, so it may not know "
            "these words. Write them in English."
        ]
    return []


def _longest(tokens: Tensor) -> int:
    """The columns that hold more than padding, and one of that, which may be the end token."""
    return int((tokens != tokens[:, -1:]).any(dim=0).nonzero().max()) + 2


def _alike(labels: Sequence[str], tokens: Tensor) -> list[str]:
    first: dict[tuple[int, ...], int] = {}
    for at, row in enumerate(tokens.tolist()):
        if (other := first.setdefault(tuple(row), at)) != at:
            return [
                f"{labels[other]!r} and {labels[at]!r} are one text to the model, so they always "
                f"tie. Reword one in {option('labels')}."
            ]
    return []
