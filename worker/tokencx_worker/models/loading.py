"""From a model's description to a network."""

import sys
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
from tokencx_core.writes import write_atomically
from tokencx_worker.engine.networks import (
    empty_network,
    from_transformers_layout,
    network_from_weights,
)
from tokencx_worker.engine.networks.vit_checks import simplified

WEIGHTS_FILE = "model.safetensors"
HEAD_FILE = "head.safetensors"  # of a model that `models probe` gave its head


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
    # Copies, since safetensors refuses tensors that share memory, as a pickle's may.
    apart = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}
    write_atomically(path, save(apart))


def assemble(spec: ModelSpec, weights: Mapping[str, Tensor]) -> nn.Module:
    """timm's own network, frozen, from weights in timm's layout."""
    if spec.plain_vit:
        return network_from_weights(spec.architecture, weights, **spec.architecture_args)
    # It is built on the CPU, since Swin and MaxViT compute tables that no file holds.
    network: nn.Module = empty_network(spec.architecture, "cpu", **spec.architecture_args)
    network.load_state_dict(as_timm_reads(weights, network))
    return network.eval().requires_grad_(False)


def as_timm_reads(weights: Mapping[str, Tensor], network: nn.Module) -> Mapping[str, Tensor]:
    """timm's own files may hold older names and computed tables, which each family filters."""
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    rename = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    if rename is None or shapes == {name: t.shape for name, t in network.state_dict().items()}:
        return weights
    renamed: dict[str, Tensor] = rename(dict(weights), network)
    # A filter also resamples tables that do not fit, which would change the output unasked.
    if not {t.numel() for t in renamed.values()} <= {shape.numel() for shape in shapes.values()}:
        return weights
    return renamed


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
