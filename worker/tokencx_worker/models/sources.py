"""From what a user names to a checkpoint: a folder, a file, a timm name or a hub repository."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants, model_info, snapshot_download, try_to_load_from_cache
from torch import Tensor

from tokencx_core.errors import DownloadFailed, InvalidOption, UnsupportedModel, option
from tokencx_worker.models import adapters
from tokencx_worker.models.checkpoint import Checkpoint, Choices
from tokencx_worker.models.configs import read_json, read_preprocessor
from tokencx_worker.models.importers import check_type
from tokencx_worker.models.importers.vits import is_classifier
from tokencx_worker.models.training_runs import (
    ADAPTER_CONFIG,
    choose_files,
    choose_folder,
    config_of,
    head_file,
)
from tokencx_worker.models.weight_files import SUFFIXES, read_weight_file
from tokencx_worker.models.zero_shot import require_transformers

_CONFIGS = ["config.json", "*processor_config.json", ADAPTER_CONFIG]
_TOKENIZER = [
    "tokenizer*",
    "special_tokens_map.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
]
# Each is fetched only where those before it are absent.
_WEIGHTS = (
    ["model*.safetensors", "model*.index.json", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "pytorch_model*.index.json", "adapter_model.bin"],
)


def read_source(source: str, choices: Choices | None = None) -> Checkpoint:
    """Only the command line may lead here, since the files may be pickles."""
    choices = choices or Choices()
    path, origin = _find(source, choices.revision, for_labels=bool(choices.labels))
    folder, notes = choose_folder(path) if path.is_dir() else (path.parent, [])
    is_adapter = path.name.startswith(("adapter_model.", ADAPTER_CONFIG))
    if (folder / ADAPTER_CONFIG).is_file() and (path.is_dir() or is_adapter):
        checkpoint = _adapted(folder, origin, choices.base)
    elif choices.base:
        raise InvalidOption(f"{origin} has no {ADAPTER_CONFIG}; leave out {option('base')}.")
    else:
        checkpoint = _read(folder if path.is_dir() else path, origin)
        if (folder / ADAPTER_CONFIG).is_file():
            notes.append(f"The adapter beside {path.name} is not used. To use it, name the folder.")
    if head := choices.head_from or (head_file(folder) if path.is_dir() else None):
        notes.append(f"The head comes from {head.name}.")
        checkpoint = replace(checkpoint, weights=_with_head(checkpoint.weights, head))
    return replace(checkpoint, notes=(*notes, *checkpoint.notes))


def find_configs(source: str, revision: str | None, *, with_tokenizer: bool = False) -> Path | None:
    """Return the folder with a source's configs. The hub is asked only for what is not cached."""
    if Path(source).is_dir():
        return Path(source)
    wanted = "tokenizer_config.json" if with_tokenizer else "preprocessor_config.json"
    with suppress(DownloadFailed, ValueError):  # the latter for a folder that has gone
        if isinstance(cached := try_to_load_from_cache(source, wanted, revision=revision), str):
            return Path(cached).parent
        if cached is None:  # else the cache knows that the repository has no such file
            return _download(source, revision, _CONFIGS + _TOKENIZER * with_tokenizer)
    return None


def _find(source: str, revision: str | None, *, for_labels: bool = False) -> tuple[Path, str]:
    if (path := Path(source).expanduser()).exists():
        return path, path.absolute().name
    repository = _repository(source)
    folder = _download(repository, revision, _CONFIGS)
    check_type(config := read_json(folder / "config.json"))
    words = _TOKENIZER if "text_config" in config else []
    if words and for_labels and not is_classifier(config):
        require_transformers()
    for patterns in _WEIGHTS:
        folder = _download(repository, revision, _CONFIGS + words + patterns)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder, f"{repository}@{folder.name}"


def _read(path: Path, origin: str) -> Checkpoint:
    folder = path if path.is_dir() else path.parent
    is_part = re.fullmatch(r"config\.json|.+\.index\.json|.+-\d+-of-\d+\.\w+", path.name)
    files, notes = choose_files(folder, origin) if path.is_dir() or is_part else ([path], [])
    if not files:
        raise UnsupportedModel(
            f"{origin} holds no weights; name a file, or a folder that has one, of the kinds "
            f"{', '.join(SUFFIXES)}."
        )
    weights: dict[str, Tensor] = {}
    config: dict[str, Any] = {}
    for file in files:
        tensors, others = read_weight_file(file)
        weights |= tensors
        config |= config_of(others)
    if not weights:
        raise UnsupportedModel(f"{files[0].name} holds no tensors; save the model's state_dict().")
    config |= read_json(folder / "config.json")
    return Checkpoint(origin, weights, config, preprocessor_in(folder), tuple(notes), folder)


def preprocessor_in(folder: Path) -> dict[str, object]:
    """Return the image processor's config, which a Trainer may save above its checkpoints."""
    above = folder.absolute().name.startswith("checkpoint-")
    return read_preprocessor(folder) or (
        read_preprocessor(folder.absolute().parent) if above else {}
    )


def _adapted(folder: Path, origin: str, given: str | None) -> Checkpoint:
    settings = read_json(folder / ADAPTER_CONFIG)
    if not (files := sorted(folder.glob("adapter_model.*"), reverse=True)):
        raise UnsupportedModel(f"{origin} lacks adapter_model.safetensors; copy it there.")
    base = _base(folder, origin, given, settings)
    adapter, own = read_weight_file(files[0])[0], read_json(folder / "config.json")
    config = base.config | own
    notes = [*base.notes, f"The LoRA adapter is merged into the weights of {base.origin}."]
    if any(name.startswith("base_model.model.classifier.") for name in adapter):
        made_by = (settings.get("auto_mapping") or {}).get("base_model_class")
        config["architectures"] = [made_by or "ForImageClassification"]
        if not own:
            notes.append(
                f"The adapter has its own head, but no labels of its own: see {option('labels')}."
            )
    weights = adapters.merged(base.weights, adapter, settings)
    preprocessor = preprocessor_in(folder) or base.preprocessor
    return Checkpoint(origin, weights, config, preprocessor, tuple(notes), base.folder)


def _base(folder: Path, origin: str, given: str | None, settings: dict[str, object]) -> Checkpoint:
    if given:
        return _read(*_find(given, None))
    if choose_files(folder, origin)[0]:
        return _read(folder, origin)
    named, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    try:
        if not named:
            raise UnsupportedModel("It names none.")
        return _read(*_find(named, str(revision) if revision else None))
    except (UnsupportedModel, DownloadFailed) as error:
        raise UnsupportedModel(
            f"{origin} is only a LoRA adapter, and its base cannot be read. {error.message} Name "
            f"the base with {option('base')}, or {adapters.MERGE}."
        ) from error


def _with_head(weights: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InvalidOption(
            f"{option('head_from')} is {path}, which is no file; check the spelling."
        )
    parts = {"backbone": weights, "head": read_weight_file(path)[0]}
    return {f"{part}.{name}": t for part, tensors in parts.items() for name, t in tensors.items()}


def _repository(source: str) -> str:
    name = re.sub(r"^(hf[-_]hub:|https://huggingface\.co/)", "", source).rstrip("/")
    if Path(name).suffix not in SUFFIXES:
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


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Fetch the files, or take the cached ones if the hub does not answer in time."""
    fetch = partial(snapshot_download, repository, revision=revision, allow_patterns=patterns)
    try:
        try:  # `snapshot_download` makes this request with no timeout
            model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as unanswered:
            with suppress(OSError):
                return Path(fetch(local_files_only=True))
            raise unanswered
        return Path(fetch())
    except Exception as error:  # the hub client raises its own, its transport's and the OS's
        raise DownloadFailed(
            f"{repository} is no folder here, and could not be fetched from the hub "
            f"({type(error).__name__}); check the name and the network. "
            "A private repository needs HF_TOKEN."
        ) from error
