"""A diffusers `VQModel`: from pixels to latents, and from a token grid back to pixels."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tokencx_core.errors import InvalidOption, InvalidSetting
from tokencx_core.images import Photo
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.features.tokens.inputs.file import PixelRange, Source

_IN_PIPELINES = "vqvae", "movq"
_WEIGHTS = "diffusion_pytorch_model"


class Vq:
    bit_depth = None  # it declares none

    prefix = 0

    def __init__(
        self, name: str, device: torch.device, size: int = 0, pixel_range: PixelRange | None = None
    ) -> None:
        name, self._network = _load(name)
        config = self._network.config
        self.stride: int = 2 ** (len(config.block_out_channels) - 1)
        if size % self.stride:
            raise InvalidOption(f"The size is {size}; {name} needs a multiple of {self.stride}.")
        self.grid, self.side = (size // self.stride,) * 2, size
        self.codebook: Tensor = self._network.quantize.embedding.weight.data.clone()
        self.source = Source(
            kind="vq",
            model=name,
            fingerprint=fingerprint(self._network),
            size=size,
            # No config holds the range. aMUSEd, which alone sets this flag, works on 0 to 1.
            pixel_range=pixel_range or ("unit" if config.lookup_from_codebook else "signed"),
        )
        self._low = -1 if self.source.pixel_range == "signed" else 0
        self._network.to(device)
        self._device = device

    def pixels(self, photo: Photo) -> Pixels:
        return middle_square(photo, self.side)

    @torch.no_grad()
    def features(self, pixels: Pixels) -> Tensor:
        """Return one photo's latent vectors: [positions, channels]."""
        image = torch.from_numpy(pixels).to(self._device).permute(2, 0, 1)[None] / 255
        latents: Tensor = self._network.encode(image * (1 - self._low) + self._low).latents
        return latents[0].flatten(1).T

    @torch.no_grad()
    def decode(self, grid: Tensor) -> Image.Image:
        embedded = self.codebook[grid][None]
        given = grid if self._network.config.lookup_from_codebook else embedded.permute(0, 3, 1, 2)
        image = self._network.decode(
            given.to(self._device), force_not_quantize=True, shape=embedded.shape
        ).sample[0]
        image = ((image - self._low) / (1 - self._low)).nan_to_num().clamp(0, 1)
        return Image.fromarray(image.mul(255).round().byte().permute(1, 2, 0).cpu().numpy())


def middle_square(photo: Photo, side: int) -> Pixels:
    return np.array(ImageOps.fit(photo.image, (side, side), Image.Resampling.BICUBIC))


def _load(name: str) -> tuple[str, Any]:
    """A folder, or OWNER/NAME[/SUBFOLDER] on the hub. Returns the name that finds it again."""
    try:
        from diffusers import VQModel
    except ImportError:
        raise InvalidSetting(
            "A VQModel needs diffusers; run pip install '.[diffusers]' in tokencx's folder"
        ) from None
    place: dict[str, Any] = {}
    if (folder := Path(name).expanduser()).exists():
        folder = folder if folder.is_dir() else folder.parent
        folder = next((folder / sub for sub in _IN_PIPELINES if (folder / sub).is_dir()), folder)
        repository = name = str(folder.resolve())
        if not any(folder.glob(f"{_WEIGHTS}.safetensors*")):
            if not (folder / f"{_WEIGHTS}.fp16.safetensors").is_file():
                raise InvalidOption(
                    f"{folder} has no {_WEIGHTS}.safetensors. A .bin or .ckpt file is a pickle, "
                    "and is never loaded; save the model with save_pretrained."
                )
            place["variant"] = "fp16"
    elif name.startswith((".", "/", "~")) or "/" not in name:
        raise InvalidOption(f"There is no folder {name}; give a VQModel's folder or hub name.")
    else:
        owner, model, *inside = name.split("/")
        repository, place["subfolder"] = f"{owner}/{model}", "/".join(inside) or None
    kind: Any = VQModel
    try:
        config = kind.load_config(repository, subfolder=place.get("subfolder"))
        if (found := config.get("_class_name")) != "VQModel":
            raise ValueError(f"it is a {found}, which has no codebook that tokencx can read")
        network, loaded = kind.from_pretrained(
            repository,
            use_safetensors=True,
            low_cpu_mem_usage=False,
            output_loading_info=True,
            **place,
        )
        if loaded["missing_keys"]:  # diffusers would leave them random
            raise ValueError(f"its weights lack {sorted(loaded['missing_keys'])[0]}")
        if (network.config.in_channels, network.config.out_channels) != (3, 3):
            raise ValueError("it does not work on RGB images")
    except Exception as error:  # diffusers raises its own, the hub client's and the OS's
        cause = " ".join(str(error).split())[:200]
        raise InvalidOption(
            f"The VQModel {name} cannot be loaded ({cause}); give a folder, or "
            "OWNER/NAME/SUBFOLDER on the hub, that holds config.json and safetensors weights."
        ) from error
    return name, network.float().eval().requires_grad_(False)
