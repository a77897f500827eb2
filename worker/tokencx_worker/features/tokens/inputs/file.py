"""The token file: grids of codebook indices, their concepts, and the codebook."""

import ast
import hashlib
import json
import math
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokencx_core.classes import ClassInfo, ClassList, imagenet_classes
from tokencx_core.errors import InvalidOption, NotFound, TokencxError, UnknownClass
from tokencx_core.storage.buckets import as_path, is_url
from tokencx_core.text import one_line, tidy
from tokencx_worker.features.tokens.context import draws_from
from tokencx_worker.passes.cache import Tensors
from tokencx_worker.passes.resuming import write_tensors

FORMAT_VERSION = 1
NO_CONCEPT = -1
TRAIN, VALIDATION, TEST = range(3)
PARTS = "train", "validation", "test"
LEAST_IMAGES = 3  # of a concept: one for each part

PixelRange = Literal["signed", "unit"]  # -1 to 1, and 0 to 1


class Source(BaseModel):
    """What made the grids, so that more photos can be encoded alike."""

    kind: Literal["vit", "vq"]
    model: str
    fingerprint: str
    block: int = 0  # of a ViT
    size: int = 0  # of a VQModel's input
    pixel_range: PixelRange = "signed"


@dataclass(frozen=True, eq=False)
class TokenFile:
    tokens: Tensor  # int64 [images, rows, columns]
    codebook: Tensor  # float32 [entries, channels]
    labels: Tensor  # int64 [images]: a place in `concepts`, or NO_CONCEPT
    concepts: tuple[str, ...] = ()
    split: Tensor | None = None  # int64 [images]
    distances: Tensor | None = None  # like `tokens`: from each patch to its entry
    photos: tuple[str, ...] = ()
    folder: Path | None = None  # where `photos` start
    source: Source | None = None
    quantisation: dict[str, Any] | None = None  # what it cost, as the source measured it
    warnings: tuple[str, ...] = ()  # about the photos and labels that it was made from

    @property
    def grid(self) -> tuple[int, int]:
        return self.tokens.shape[1], self.tokens.shape[2]

    @cached_property
    def classes(self) -> ClassList:
        """The concepts. One that is named by an ImageNet synset gets that class's words too."""
        known = {info.synset: info for info in imagenet_classes()}
        return ClassList(
            [
                replace(known[name], class_id=at) if name in known else ClassInfo(at, "", name)
                for at, name in enumerate(self.concepts)
            ]
        )

    def title(self, concept: int) -> str:
        info = self.classes[concept]
        is_shared = sum(other.label == info.label for other in self.classes) > 1
        return f"{info.synset} {info.label}".strip() if is_shared else info.label

    def name(self, image: int) -> str:
        return self.photos[image] if self.photos else f"image {image}"

    def concept(self, name: str) -> int:
        """Find a concept by name. A number counts as a name too, and never as an index."""
        if (text := tidy(name)) in self.concepts:
            return self.concepts.index(text)
        if not re.fullmatch(r"[+-]?[0-9]*", text):
            with suppress(UnknownClass):
                return self.classes.resolve(text).class_id
        listed = ", ".join(map(self.title, range(min(len(self.concepts), 20))))
        more = ", ..." if len(self.concepts) > 20 else ""
        raise UnknownClass(f"There is no concept {text[:80]!r}; use one of {listed}{more}.")

    def image(self, name: str) -> int:
        """Find an image by its name in `photos`, or by its index."""
        if name in self.photos:
            return self.photos.index(name)
        if re.fullmatch(r"[0-9]{1,18}", name) and int(name) < len(self.tokens):
            return int(name)
        named = f", or a name such as {self.photos[0]}" if self.photos else ""
        raise NotFound(f"There is no image {name!r}; use 0 to {len(self.tokens) - 1}{named}.")

    def images(self, *parts: int, concept: int | None = None) -> Tensor:
        """Return the indices of the images that lie in one of `parts`."""
        assert self.split is not None
        wanted = self.labels != NO_CONCEPT if concept is None else self.labels == concept
        return (wanted & torch.isin(self.split, torch.tensor(parts))).nonzero()[:, 0]

    def only(self, concepts: Sequence[int]) -> "TokenFile":
        """Keep these concepts. Other images lose their label but stay, so that no index changes."""
        labels = torch.full_like(self.labels, NO_CONCEPT)
        for new, old in enumerate(concepts):
            labels[self.labels == old] = new
        return replace(self, labels=labels, concepts=tuple(self.concepts[at] for at in concepts))

    def has_codebook(self, other: Tensor) -> bool:
        """Return whether two codebooks are equal, up to the rounding of a lower precision."""
        if other.shape != self.codebook.shape:
            return False
        return bool((other.cpu() - self.codebook).norm() <= 0.01 * self.codebook.norm())

    def digest(self) -> str:
        parts = (self.tokens, self.codebook, self.labels, self.split)
        return digest_of(*(part for part in parts if part is not None), text=repr(self.concepts))

    def write(self, path: Path) -> None:
        tensors = {
            "tokens": self.tokens.int(),
            "codebook": self.codebook,
            "labels": self.labels.int(),
            "split": self.split,
            "distances": self.distances,
        }
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "concepts": self.concepts and json.dumps(self.concepts),
            "photos": self.photos and json.dumps(self.photos),
            "folder": self.folder and json.dumps(str(self.folder)),
            "source": self.source and self.source.model_dump_json(),
            "quantisation": self.quantisation and json.dumps(self.quantisation),
            "warnings": "\n".join(map(one_line, self.warnings)) or None,
        }
        write_tensors(
            path,
            {name: tensor for name, tensor in tensors.items() if tensor is not None},
            {name: text for name, text in metadata.items() if isinstance(text, str)},
        )


def digest_of(*tensors: Tensor, text: str = "") -> str:
    found = hashlib.sha256(text.encode(errors="backslashreplace"))
    for tensor in tensors:
        found.update(repr(tuple(tensor.shape)).encode())
        found.update(tensor.cpu().contiguous().numpy().data)
    return found.hexdigest()


def split_of(labels: Tensor, identities: Sequence[Hashable], seed: int) -> Tensor:
    """Split each concept 70/10/20. Copies of an image stay together, so that none leaks."""
    split = torch.full_like(labels, TRAIN)
    parts: dict[Hashable, int] = {}
    for concept in labels[labels != NO_CONCEPT].unique().tolist():
        images = (labels == concept).nonzero()[:, 0].tolist()
        own = list(dict.fromkeys(identities[image] for image in images))
        tests, checks = max(round(0.2 * len(own)), 1), max(round(0.1 * len(own)), 1)
        for rank, at in enumerate(torch.randperm(len(own), generator=draws_from(seed, concept))):
            part = TEST if rank < tests else VALIDATION if rank < tests + checks else TRAIN
            parts.setdefault(own[at], part)
        split[images] = torch.tensor([parts[identities[image]] for image in images])
    return split


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    if not path.is_file():
        raise NotFound(f"There is no file {path}.")
    try:
        with safe_open(path, "pt", backend="pread") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise InvalidOption(
            f"{path} is cut off, or is no safetensors file ({error}); write it again with "
            "safetensors' save_file. What torch.save or numpy writes is not read."
        ) from None


def read_tokens(path: Path) -> TokenFile:
    tensors, metadata = read_tensors(path)
    try:
        return _checked(tensors, metadata, path.resolve().parent)
    except TokencxError as error:
        raise InvalidOption(f"{path} is not a usable token file: {error.message}.") from None


def _checked(tensors: Tensors, metadata: dict[str, str], parent: Path) -> TokenFile:
    version = metadata.get("format_version", str(FORMAT_VERSION)).strip()
    if version not in (f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0"):
        raise InvalidOption(f"its format_version is {version[:20]!r}, and this tokencx reads 1")
    for name in ("tokens", "codebook"):
        if name not in tensors:
            held = ", ".join(sorted(tensors)[:8]) or "none"
            raise InvalidOption(f"it needs a tensor named {name!r}, and has {held}")
    codebook = tensors["codebook"].float()
    if codebook.ndim != 2 or len(codebook) < 2 or not codebook.numel():
        raise InvalidOption(f"'codebook' is {list(codebook.shape)}, not [entries, channels]")
    if not codebook.isfinite().all() or (codebook == codebook[0]).all():
        raise InvalidOption("'codebook' holds NaN or infinity, or all its entries are the same")
    tokens = _as_grids(_whole(tensors, "tokens", 0, len(codebook) - 1), metadata.get("grid"))
    count = len(tokens)

    labels = torch.full((count,), NO_CONCEPT)
    if "labels" in tensors:
        labels = _each(_whole(tensors, "labels", NO_CONCEPT, 2**31 - 1), "labels", count)
    used = labels[labels != NO_CONCEPT].unique()
    names = _names(metadata, "concepts", len(used))
    if names and (unnamed := [label for label in used.tolist() if label not in names]):
        raise InvalidOption(
            f"'concepts' has {len(names)} names, and none for label {unnamed[0]} (a list starts "
            "at label 0)"
        )
    concepts = tuple(tidy(names.get(label, str(label))) for label in used.tolist())
    if len(set(concepts)) < len(concepts) or "" in concepts:
        raise InvalidOption("two labels have the same name in 'concepts', or one has none")

    photos = tuple(name for _, name in sorted(_names(metadata, "photos", count).items()))
    if photos and len(photos) != count:
        raise InvalidOption(f"'photos' has {len(photos)} names for {count} images")
    distances = tensors.get("distances")
    if distances is not None and distances.numel() != tokens.numel():
        raise InvalidOption("'distances' needs the shape of 'tokens'")
    folder = _literal(metadata.get("folder", "."))
    try:
        source = Source.model_validate_json(metadata["source"]) if "source" in metadata else None
    except ValidationError:
        source = None  # a generator's own note under the same name
    start = as_path(folder if isinstance(folder, str) else metadata["folder"]).expanduser()
    quantisation = _literal(metadata.get("quantisation", ""))
    return TokenFile(
        tokens,
        codebook,
        torch.where(labels == NO_CONCEPT, labels, torch.searchsorted(used, labels)),
        concepts,
        _each(_whole(tensors, "split", TRAIN, TEST), "split", count)
        if "split" in tensors
        else None,
        None if distances is None else distances.float().reshape(tokens.shape),
        photos,
        (start if is_url(start) else parent / start) if photos else None,
        source,
        quantisation if source and isinstance(quantisation, dict) else None,
        tuple(metadata.get("warnings", "").splitlines()),
    )


def _whole(tensors: Tensors, name: str, least: int, most: int) -> Tensor:
    stored = tensors[name]
    if not stored.numel():
        raise InvalidOption(f"{name!r} is empty")
    values = stored.long()
    if stored.is_floating_point():
        if not torch.equal(values.double(), stored.double()):
            raise InvalidOption(f"{name!r} holds numbers that are not whole")
        if values.max() >= 2 / torch.finfo(stored.dtype).eps:
            raise InvalidOption(
                f"{name!r} is {stored.dtype}, which has rounded numbers this large; save integers"
            )
    low, high = int(values.min()), int(values.max())
    if low < least or high > most:
        raise InvalidOption(f"{name!r} runs from {low} to {high}, outside {least} to {most}")
    return values


def _each(values: Tensor, name: str, count: int) -> Tensor:
    if values.numel() != count or values.squeeze().ndim > 1:
        raise InvalidOption(
            f"{name!r} is {list(values.shape)}; give one number for each of the {count} images"
        )
    return values.flatten()


def _as_grids(tokens: Tensor, grid: str | None) -> Tensor:
    if tokens.ndim == 4:
        tokens = tokens.squeeze(1 if tokens.shape[1] == 1 else 3)
    if tokens.ndim == 3:
        return tokens
    if tokens.ndim != 2:
        raise InvalidOption(f"'tokens' is {list(tokens.shape)}, not [images, rows, columns]")
    positions = tokens.shape[1]
    sides = list(map(int, re.findall(r"[0-9]{1,9}", grid or ""))) or [math.isqrt(positions)]
    if len(sides) > 2 or sides[0] * sides[-1] != positions:
        raise InvalidOption(
            f"'tokens' has {positions} positions an image, which do not fill a grid of "
            f"{sides[0]} x {sides[-1]}; save it as [images, rows, columns]"
        )
    return tokens.reshape(-1, sides[0], sides[-1])


def _literal(text: str) -> object:
    """Parse JSON or a Python literal. Any other text is returned as it is."""
    text = text.lstrip("\ufeff").strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith(("[", "(", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return text


def _names(metadata: dict[str, str], key: str, needed: int) -> dict[int, str]:
    """Read names from a list, a mapping in either direction, lines, or a comma-separated line."""
    found = _literal(metadata.get(key, ""))
    if isinstance(found, str) and not re.search(r"^\s*[\[{]", found, re.MULTILINE):
        lines = [line for line in found.splitlines() if line.strip()]
        found = [name.strip() for name in (found.split(",") if len(lines) == 1 else lines)]
        # A header, or a comma inside a name, would shift every name after it.
        if found and needed and len(found) != needed:
            raise InvalidOption(
                f"{key!r} reads as {len(found)} names where {needed} are needed; write it as a "
                'JSON list, such as ["cat", "dog"]'
            )
    if isinstance(found, list | tuple):
        found = dict(enumerate(found))
    elif isinstance(found, dict) and all(isinstance(label, int) for label in found.values()):
        found = {label: name for name, label in found.items()}
    if isinstance(found, dict) and all(isinstance(name, str | int) for name in found.values()):
        with suppress(ValueError, TypeError):
            return {int(label): str(name) for label, name in found.items()}
    raise InvalidOption(f'{key!r} is not a list of names; write JSON, such as ["cat", "dog"]')
