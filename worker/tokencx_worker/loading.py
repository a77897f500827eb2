"""From a model's description to a network on its device."""

import re
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from tokencx_core.catalog import ModelSpec, model_folder
from tokencx_core.errors import DownloadFailed, InvalidSetting
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks import from_transformers_layout, network_from_weights

WEIGHTS_FILE = "model.safetensors"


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


def load_network(home: Path, spec: ModelSpec) -> nn.Module:
    """The frozen float32 network, on the host."""
    path = weights_path(home, spec)
    try:
        # Read, not mapped: joined and converted tensors would otherwise be resident twice.
        weights = load_file(path, backend="pread")
        if spec.layout == "transformers":
            weights = from_transformers_layout(weights)
        if not spec.plain_vit:
            # Built in full, since Swin and MaxViT compute tables that no file holds.
            network = timm.create_model(spec.architecture, **spec.architecture_args)
            network.load_state_dict(weights)
            return network.eval().requires_grad_(False)
        return network_from_weights(spec.architecture, weights, **spec.architecture_args)
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InvalidSetting(
            f"The weights of {spec.name} cannot be used ({cause}); replace or delete {path}."
        ) from error
