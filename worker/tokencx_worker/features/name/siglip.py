"""SigLIP's embeddings of texts, of photos, and of places in photos."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from tokencx_bank_store.text_embeddings import TextEmbeddings
from tokencx_core.errors import DownloadFailed, InvalidOption
from tokencx_core.settings import Settings
from tokencx_core.tasks import Floats
from tokencx_worker.engine.networks.matmul import has_onednn
from tokencx_worker.engine.tuned.int8 import Int8Linear
from tokencx_worker.models.device import choose_device
from tokencx_worker.models.pretrained import is_spelt_in_bytes, quiet_transformers, require_siglip

REPOSITORY = "google/siglip-base-patch16-224"
_FILES = ("config.json", "model.safetensors", "spiece.model", "tokenizer_config.json")
_TEXT_LENGTH = 64  # SigLIP was trained on texts that were padded to this
_TEXTS_AT_ONCE = 16


def require_naming() -> None:
    require_siglip("Suggested names need")


class Siglip:
    """Each tower loads when it is first used. Every embedding has length 1.

    On a CPU it runs in int8, unless the precision is "exact".
    """

    def __init__(self, settings: Settings) -> None:
        require_naming()
        self._device = choose_device(settings)
        self._is_fast = settings.precision != "exact" and self._device.type == "cpu"
        own = settings.home / "siglip"
        self._folder = own if own.is_dir() else _fetched(own)
        self._stored = TextEmbeddings(settings.home)

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """Return [texts, width]. Only texts that no earlier run has embedded need the model."""
        new = [text for text in dict.fromkeys(texts) if text not in self._stored.known]
        embedded: dict[str, Floats] = {}
        for at in range(0, len(new), _TEXTS_AT_ONCE):
            part = new[at : at + _TEXTS_AT_ONCE]
            found = self._text(self._tokenised(part).to(self._device)).pooler_output
            embedded |= dict(zip(part, found.cpu().numpy(), strict=True))
        if embedded:
            self._stored.add(embedded)
        return torch.from_numpy(np.stack([self._stored.known[text] for text in texts]))

    @torch.inference_mode()
    def photo(self, image: Image.Image) -> tuple[Tensor, Tensor]:
        """Its embedding, and its tokens, [rows, columns, width]. It is squeezed into a square."""
        config = self._vision.config
        square = image.resize((config.image_size,) * 2, Image.Resampling.BICUBIC)
        pixels = torch.from_numpy(np.array(square)).to(self._device).permute(2, 0, 1) / 127.5 - 1
        found = self._vision(pixels[None])
        rows = config.image_size // config.patch_size
        tokens = found.last_hidden_state[0].unflatten(0, (rows, -1))
        return normalize(found.pooler_output.cpu())[0], tokens.cpu()

    @torch.inference_mode()
    def places(self, tokens: Tensor) -> Tensor:
        """What the pooling head makes of each token, [places, width], if it sees no other."""
        head = self._vision.head
        attention, tokens = head.attention, tokens.to(self._device)
        weight, bias = attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2]
        pooled = attention.out_proj(linear(tokens, weight, bias))
        return normalize((pooled + head.mlp(head.layernorm(pooled))).cpu())

    def can_read(self, text: str) -> bool:
        return text in self._stored.known or not self._fault(text)

    def _fault(self, text: str) -> str | None:
        pieces = self._tokenizer.tokenize(text)
        if len(pieces) >= _TEXT_LENGTH:
            return f"{text[:80]!r} is too long for SigLIP; use a few words."
        if is_spelt_in_bytes(pieces):
            return f"SigLIP lacks letters of {text[:80]!r}; write it in English."
        return None

    def _tokenised(self, texts: Sequence[str]) -> Tensor:
        if fault := next(filter(None, map(self._fault, texts)), None):
            raise InvalidOption(fault)
        rows = self._tokenizer(list(texts), padding="max_length", max_length=_TEXT_LENGTH)
        return torch.tensor(rows.input_ids)

    @cached_property
    def _tokenizer(self) -> Any:
        with quiet_transformers() as transformers:
            return transformers.SiglipTokenizer.from_pretrained(self._folder)

    @cached_property
    def _text(self) -> Any:
        return self._load("SiglipTextModel")

    @cached_property
    def _vision(self) -> Any:
        return self._load("SiglipVisionModel")

    def _load(self, tower: str) -> Any:
        with quiet_transformers() as transformers:
            model = getattr(transformers, tower).from_pretrained(
                self._folder, dtype=torch.float32, use_safetensors=True
            )
        model = model.to(self._device).eval()
        for name, layer in list(model.named_modules()):
            is_large = isinstance(layer, nn.Linear) and "encoder" in name
            if self._is_fast and is_large and has_onednn(layer.weight):
                model.set_submodule(name, _Int8(layer))
            elif self._is_fast and name.endswith("activation_fn") and "encoder" in name:
                # On a CPU, SigLIP's tanh form takes a quarter of the pass. The two differ by 0.001.
                model.set_submodule(name, nn.GELU())
        return model


class _Int8(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._multiply = Int8Linear(layer.requires_grad_(False))

    def forward(self, tokens: Tensor) -> Tensor:
        return self._multiply(tokens.flatten(0, 1)).view(*tokens.shape[:2], -1)


def _fetched(own: Path) -> Path:
    """Without a request to the hub, once the files are there."""
    try:
        paths = [
            try_to_load_from_cache(REPOSITORY, name) or hf_hub_download(REPOSITORY, name)
            for name in _FILES
        ]
    except Exception as error:  # the hub client raises its own, its transport's and the OS's
        raise DownloadFailed(
            f"{REPOSITORY} could not be fetched ({type(error).__name__}); check the network, or "
            f"put that repository's files into {own}."
        ) from error
    return Path(str(paths[0])).parent
