"""From a model's description to a network on its device."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from tokencx_core.catalog import ModelSpec, model_folder
from tokencx_core.errors import DownloadFailed, InvalidSetting
from tokencx_core.settings import Settings
from tokencx_core.writes import write_atomically
from tokencx_worker.engine.anatomy import simplified
from tokencx_worker.engine.networks import (
    create_network,
    from_transformers_layout,
    network_from_weights,
)

WEIGHTS_FILE = "model.safetensors"
HEAD_FILE = "head.safetensors"  # of a model that `models probe` gave its head


def choose_device(settings: Settings) -> torch.device:
    """The device that `TOKENCX_DEVICE` names. Also applies `TOKENCX_THREADS` to this thread."""
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    name = settings.device.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise InvalidSetting(f"TOKENCX_DEVICE is {name!r}; use auto, cpu, cuda or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InvalidSetting(
            f"TOKENCX_DEVICE is {name!r}, but torch sees {count} CUDA devices; use auto or cpu."
        )
    return torch.device("cuda", index)


def weights_path(home: Path, spec: ModelSpec) -> Path:
    """The file in the model's own folder if there is one, else the hub's, fetched once."""
    local = model_folder(home, spec.name) / WEIGHTS_FILE
    if spec.repository is None or local.is_file():
        return local
    cached = try_to_load_from_cache(spec.repository, WEIGHTS_FILE, revision=spec.revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(spec.repository, WEIGHTS_FILE, revision=spec.revision))
    except Exception as error:  # the hub client raises its own, its transport's and the OS's
        raise DownloadFailed(
            f"The weights of {spec.name} could not be fetched from {spec.repository} "
            f"({type(error).__name__}); check the network, or put that repository's "
            f"{WEIGHTS_FILE} into $TOKENCX_HOME/models/{spec.name}/."
        ) from error


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """Written by Python, so that the file gets the usual permissions and a full disk its error."""
    write_atomically(path, save({name: tensor.contiguous() for name, tensor in weights.items()}))


def assemble(spec: ModelSpec, weights: Mapping[str, Tensor]) -> nn.Module:
    """timm's own network, frozen, from weights in timm's layout."""
    if spec.plain_vit:
        return network_from_weights(spec.architecture, weights, **spec.architecture_args)
    # Built in full, since Swin and MaxViT compute tables that no file holds.
    network: nn.Module = create_network(spec.architecture, **spec.architecture_args)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


def network_of(spec: ModelSpec, weights: Mapping[str, Tensor]) -> nn.Module:
    network = assemble(spec, weights)
    return simplified(network) if spec.plain_vit else network


def read_weights(home: Path, spec: ModelSpec) -> dict[str, Tensor]:
    """Under timm's names."""
    path = weights_path(home, spec)
    with _blaming(spec, path):
        # Read, not mapped: joined and converted tensors would otherwise be resident twice.
        weights = load_file(path, backend="pread")
        if spec.layout == "transformers":
            weights = from_transformers_layout(weights)
    if spec.bare_fingerprint:
        with _blaming(spec, path.with_name(HEAD_FILE)):
            weights |= load_file(path.with_name(HEAD_FILE), backend="pread")
    return weights


def load_network(home: Path, spec: ModelSpec) -> nn.Module:
    """The frozen float32 network, on the host."""
    weights = read_weights(home, spec)
    with _blaming(spec, weights_path(home, spec)):
        return network_of(spec, weights)


@contextmanager
def _blaming(spec: ModelSpec, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InvalidSetting(
            f"The weights of {spec.name} cannot be used ({cause}); replace or delete {path}."
        ) from error
