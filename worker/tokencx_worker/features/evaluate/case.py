"""One photo under evaluation, with the work that its methods and metrics share."""

import io
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokencx_core.datasets import photo_seed
from tokencx_core.datasets.boxes import draw_boxes
from tokencx_core.datasets.keypoints import place_keypoints
from tokencx_core.datasets.masks import draw_mask
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_core.writes import write_atomically
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks.heads import predicted
from tokencx_worker.features.evaluate.contenders import Contender, ContenderMapper
from tokencx_worker.features.evaluate.formulas import without
from tokencx_worker.features.evaluate.ledger import map_file
from tokencx_worker.passes.reading import Decoded

_SUBSETS = 20


class NoScore(Exception):
    """A failure that is counted, with its reason."""


class Case:
    def __init__(
        self,
        options: EvaluateOptions,
        mapper: ContenderMapper,
        photo: Decoded,
        kept_maps: Path | None,
    ) -> None:
        self.options, self.mapper, self.entry = options, mapper, photo.entry
        self.size = mapper.spec.size
        self.pixels = photo.input
        self.image = mapper.backbone.normalise(torch.from_numpy(self.pixels))
        self._frame = photo.size
        self._kept_maps = kept_maps
        self._maps: dict[str, Tensor] = {}
        self._probes: dict[object, Probe] = {}

    @cached_property
    def logits(self) -> Tensor:
        return self.mapper.backbone.logits(self.image[None])[0]

    @cached_property
    def blank_logits(self) -> Tensor:
        return self.mapper.backbone.logits(torch.zeros_like(self.image)[None])[0]

    @cached_property
    def target(self) -> int:
        if self.options.target == "predicted":
            return int(predicted(self.logits, self.mapper.spec.activation))
        assert self.entry.class_id is not None
        return self.entry.class_id

    @cached_property
    def boxes(self) -> Tensor:
        return torch.from_numpy(draw_boxes(self.entry.boxes, self._frame, self.mapper.spec))

    @cached_property
    def mask(self) -> Tensor:
        assert self.entry.mask
        values = tuple(self.options.mask_value)
        return torch.from_numpy(draw_mask(self.entry.mask, values, self._frame, self.mapper.spec))

    @cached_property
    def keypoints(self) -> list[tuple[str, int, int]]:
        return place_keypoints(self.entry.keypoints, self._frame, self.mapper.spec)

    @cached_property
    def subsets(self) -> tuple[Tensor, Tensor]:
        """Random sets of as many values as a row has pixels, and the logit's drop without each."""
        draws, count = self.probe().generator(), self.image.numel()
        sets = [torch.randperm(count, generator=draws)[: self.size[1]] for _ in range(_SUBSETS)]
        return torch.stack(sets), self.drops(sets)

    def drops(self, feature_sets: list[Tensor]) -> Tensor:
        logits = self.probe().logits_of(without(self.image, each) for each in feature_sets)
        return (self.logits - logits)[:, self.target].cpu()

    def probe(
        self, key: object = None, image: Tensor | None = None, mapper: ContenderMapper | None = None
    ) -> Probe:
        """Return the photo's probe, or under another `key` that of a changed image or network."""
        if key not in self._probes:
            self._probes[key] = Probe(
                (mapper or self.mapper).backbone,
                self.image if image is None else image,
                self.target,
                photo_seed(self.options.seed, self.entry.name),
            )
        return self._probes[key]

    def saliency(self, contender: Contender) -> Tensor:
        """Return the map at [height, width], or raise `NoScore` if it is flat or not finite."""
        if contender.label not in self._maps:
            try:
                kept = np.load(self._file(contender) or "", allow_pickle=False)
                self._maps[contender.label] = torch.from_numpy(kept)
            except (OSError, ValueError, EOFError):
                self._keep(contender, self.mapper.map(contender, self.probe()))
        found = self._maps[contender.label]
        if not found.isfinite().all():
            raise NoScore("The map is not finite.")
        if found.min() == found.max():
            raise NoScore("The map is flat.")
        return self.at_full_size(found)

    def time(self, contender: Contender) -> tuple[float, float]:
        """Return the wall and CPU seconds of one map, computed without any shared pass."""
        probe = self.probe(key="timed")
        del self._probes["timed"]
        if probe.image.is_cuda:
            torch.cuda.synchronize(probe.image.device)
        wall, cpu = time.perf_counter(), time.process_time()
        found = self.mapper.map(contender, probe)  # its copy to the host waits for the device
        seconds = time.perf_counter() - wall, time.process_time() - cpu
        self._keep(contender, found)
        return seconds

    def at_full_size(self, found: Tensor) -> Tensor:
        return upsample(found[None], self.size)[0]

    def _keep(self, contender: Contender, found: Tensor) -> None:
        self._maps[contender.label] = found
        if file := self._file(contender):
            np.save(data := io.BytesIO(), found.numpy())
            write_atomically(file, data.getvalue())

    def _file(self, contender: Contender) -> Path | None:
        return self._kept_maps and map_file(self._kept_maps, contender.label, contender.setup)
