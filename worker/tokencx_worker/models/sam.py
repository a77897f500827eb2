"""Segment Anything, through transformers: the masks that fit some clicks and a box."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import model_info, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from tokencx_core.catalog import IMAGENET
from tokencx_core.errors import DownloadFailed, InvalidOption, InvalidSetting
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels, Prompt
from tokencx_worker.models.pretrained import has_transformers, quiet_transformers

_FILES = ["config.json", "*.safetensors", "*.safetensors.index.json"]
_SAM_2_SIDE = 512  # as large as a task's photo. Its own 1024 takes five times as long.
_CACHED_PHOTOS = 4  # an annotator clicks on one photo many times
_HUB_TIMEOUT = 10.0  # seconds for the hub's first answer
_RETRY_AFTER = 60.0  # seconds for which a failed download is reported without a new attempt


class Candidates(NamedTuple):
    odds: Tensor  # [masks, rows, columns] over the whole photo, on the host
    quality: Tensor  # [masks]: the overlap with a true object that SAM expects


class Embedded(NamedTuple):
    features: Any
    size: tuple[int, int]  # the photo's width and height in SAM's square input


class Sam:
    """Loads on first use. The caller holds the device's lock."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._name, self._device = settings.sam_model, device
        self._recent: OrderedDict[object, Embedded] = OrderedDict()
        self._loaded: Any = None
        self._loading: Future[Any] | None = None
        self._failed_at = 0.0

    def load(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Download and load the network in a thread of its own, and wait for it.

        `while_waiting` is called many times a second, so that the caller can let other work use
        the device. It may raise to give up; the load then goes on for the next caller.
        """
        if self._loaded is not None:
            return
        if self._loading is None or self._may_retry(self._loading):
            self._loading = Future()
            threading.Thread(target=self._load_into, args=[self._loading], daemon=True).start()
        loading = self._loading
        while not wait([loading], timeout=0.02).done:
            while_waiting()
        self._loaded = loading.result().to(self._device)

    def embed(self, photo: Pixels) -> Embedded:
        key = photo.shape, hashlib.sha256(photo.tobytes()).digest()
        if key not in self._recent:
            self._recent[key] = self._encode(photo)
        self._recent.move_to_end(key)
        if len(self._recent) > _CACHED_PHOTOS:
            self._recent.popitem(last=False)
        return self._recent[key]

    @torch.no_grad()
    def candidates(self, photo: Embedded, prompts: Sequence[Prompt]) -> Candidates:
        """Return three candidate masks for each prompt."""
        odds, quality = zip(*(self._decode(photo, prompt) for prompt in prompts), strict=True)
        return Candidates(torch.cat(odds), torch.cat(quality))

    @property
    def _side(self) -> int:
        return int(self._network.config.prompt_encoder_config.image_size)

    @torch.no_grad()
    def _encode(self, photo: Pixels) -> Embedded:
        side, (height, width) = self._side, photo.shape[:2]
        size = side, side
        if self._network.config.model_type == "sam":  # it keeps proportions, and pads
            scale = side / max(width, height)
            size = max(round(width * scale), 1), max(round(height * scale), 1)
        image = to_tensor(Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR))
        square = torch.zeros(1, 3, side, side)
        square[0, :, : size[1], : size[0]] = normalize(image, IMAGENET["mean"], IMAGENET["std"])
        return Embedded(self._network.get_image_embeddings(square.to(self._device)), size)

    def _decode(self, photo: Embedded, prompt: Prompt) -> Candidates:
        scale = torch.tensor(photo.size, dtype=torch.float32)
        given: dict[str, Tensor] = {}
        if prompt.points:
            points = torch.tensor(prompt.points, dtype=torch.float32)[None, None]
            given |= {"input_points": points[..., :2] * scale, "input_labels": points[..., 2].int()}
        if prompt.box:
            given["input_boxes"] = torch.tensor([[prompt.box]]) * scale.repeat(2)
        given = {name: value.to(self._device) for name, value in given.items()}
        found = self._network(image_embeddings=photo.features, multimask_output=True, **given)
        odds = found.pred_masks[0, 0].cpu()
        columns, rows = (
            max(round(length * odds.shape[-1] / self._side), 1) for length in photo.size
        )
        return Candidates(odds[:, :rows, :columns], found.iou_scores[0, 0].cpu())

    @property
    def _network(self) -> Any:
        self.load()
        return self._loaded

    def _may_retry(self, loading: Future[Any]) -> bool:
        error = loading.exception() if loading.done() else None
        if isinstance(error, DownloadFailed):
            return time.monotonic() - self._failed_at > _RETRY_AFTER
        return error is not None

    def _load_into(self, loading: Future[Any]) -> None:
        try:
            loading.set_result(_network_on_host(self._name))
        except Exception as error:  # `load` raises it
            self._failed_at = time.monotonic()
            loading.set_exception(error)


def _network_on_host(name: str) -> Any:
    if not has_transformers():
        raise InvalidOption(
            "refine=sam needs Segment Anything. Install it where the model runs, with: "
            "pip install '.[sam]' in tokencx's folder. Or use refine=edges."
        )
    folder = _folder(name)
    try:
        with quiet_transformers() as transformers:
            return _load(transformers, folder).eval().requires_grad_(False)
    except Exception as error:  # transformers raises nearly every built-in type
        cause = " ".join(str(error).split())[:200]
        raise InvalidSetting(
            f"TOKENCX_SAM_MODEL, {name}, cannot be used ({cause}); "
            "name a SAM or a SAM 2 in transformers' format."
        ) from error


def _folder(name: str) -> Path:
    """Return a local folder, or the hub's cached copy, and only otherwise ask the hub."""
    if (own := Path(name).expanduser()).is_dir():
        return own
    try:
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
            if (cached / "config.json").is_file() and any(cached.glob("*.safetensors")):
                return cached
        # `snapshot_download` starts with this request, but would wait for its answer forever.
        model_info(name, timeout=_HUB_TIMEOUT)
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the hub client raises its own, its transport's and the OS's
        raise DownloadFailed(
            f"{name} could not be fetched for refine=sam ({type(error).__name__}); check the "
            "network, or copy that repository to a folder and set TOKENCX_SAM_MODEL to it."
        ) from error


def _load(transformers: Any, folder: Path) -> Any:
    kind = transformers.PretrainedConfig.get_config_dict(folder)[0].get("model_type")
    if kind not in ("sam", "sam2", "sam2_video"):
        raise ValueError(f"its model_type is {kind!r}")
    family = transformers.SamModel if kind == "sam" else transformers.Sam2Model
    config = family.config_class.from_pretrained(folder)
    if kind != "sam":
        config.prompt_encoder_config.image_size = _SAM_2_SIDE
        config.vision_config.backbone_feature_sizes = [[_SAM_2_SIDE // n] * 2 for n in (4, 8, 16)]
    network, report = family.from_pretrained(
        folder, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} weights")
    return network
