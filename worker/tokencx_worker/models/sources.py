"""From what a user names to files: a folder, a checkpoint, a timm name or a hub repository."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokencx_core.errors import DownloadFailed, UnsupportedModel

_FETCHED = ["config.json", "preprocessor_config.json", "model*.safetensors", "model*.index.json"]
_PICKLES = {".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".tar"}
_CURE = (
    "tokencx never loads a pickle, which can run code. Where you trust the model, load it and "
    'write `safetensors.torch.save_model(model, "model.safetensors")`, or call `save_pretrained`.'
)


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # a repository and its commit, or a file's name
    weights: dict[str, Tensor]
    config: dict[str, Any]  # empty where there is no file
    preprocessor: dict[str, Any]


def read_source(source: str, revision: str | None = None) -> Checkpoint:
    path, origin = Path(source).expanduser(), None
    if not path.exists():
        repository = _repository(source)
        path = _download(repository, revision)
        origin = f"{repository}@{path.name}"
    folder = path if path.is_dir() else path.parent
    files = _weight_files(path, origin or source)
    return Checkpoint(
        origin=origin or path.absolute().name,
        weights={name: tensor for file in files for name, tensor in _read_weights(file).items()},
        config=_read_json(folder / "config.json"),
        preprocessor=_read_json(folder / "preprocessor_config.json"),
    )


def _repository(source: str) -> str:
    name = re.sub(r"^(hf[-_]hub:|https://huggingface\.co/)", "", source).rstrip("/")
    if Path(name).suffix not in {".safetensors", *_PICKLES}:
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            return name
        if re.fullmatch(r"\w[\w.-]*", name) and timm.is_model(name):
            try:
                published = timm.get_pretrained_cfg(name)
            except RuntimeError:
                published = None
            if published and published.hf_hub_id:
                return str(published.hf_hub_id)
            tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
            raise UnsupportedModel(
                f"timm has no weights named {name!r}; use {', '.join(tags) or 'another model'}."
            )
    raise UnsupportedModel(
        f"{source!r} is no file or folder, no timm name and no hub repository such as "
        "facebook/dinov2-small; check the spelling."
    )


def _download(repository: str, revision: str | None) -> Path:
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=_FETCHED))
    except Exception as error:  # the hub client raises its own, its transport's and the OS's
        raise DownloadFailed(
            f"{repository} is no folder here, and could not be fetched from the hub "
            f"({type(error).__name__}); check the name and the network. "
            "A private repository needs HF_TOKEN."
        ) from error


def _weight_files(path: Path, name: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if shards := _read_json(path / "model.safetensors.index.json").get("weight_map"):
        return [path / Path(file).name for file in sorted(set(shards.values()))]
    files = sorted(path.glob("[!.]*.safetensors"))
    if len(files) > 1:
        raise UnsupportedModel(f"{name} holds {len(files)} safetensors files; name one of them.")
    if not files:
        raise UnsupportedModel(f"{name} holds no safetensors file. {_CURE}")
    return files


def _read_weights(path: Path) -> dict[str, Tensor]:
    """A file is judged by what it holds, not by its name."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" and (start.startswith((b"PK", b"\x80")) or path.suffix in _PICKLES):
        raise UnsupportedModel(f"{path.name} is a pickle, not a safetensors file. {_CURE}")
    if start.startswith(b"version h"):
        raise UnsupportedModel(f"{path.name} is a Git LFS pointer; run `git lfs pull` beside it.")
    try:
        weights = load_file(path, backend="pread")
    except SafetensorError as error:
        raise UnsupportedModel(
            f"{path.name} is damaged, cut off or no safetensors file ({error}); copy it again."
        ) from None
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            weights[name] = tensor.float()
            if not weights[name].isfinite().all():
                raise UnsupportedModel(
                    f"{name} in {path.name} holds NaN or infinity; use an earlier checkpoint."
                )
        elif name.endswith(".weight"):
            raise UnsupportedModel(f"{path.name} is quantised; use the floating-point weights.")
    return weights


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())  # finds the encoding itself
    except ValueError as error:
        raise UnsupportedModel(f"{path.name} is not valid JSON ({error}); correct it.") from None
    if not isinstance(fields, dict):
        raise UnsupportedModel(f"{path.name} is not a JSON object; correct it.")
    return fields
