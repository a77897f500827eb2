"""A ViT has no codebook, so it gets one: k-means on the patch tokens that leave one block."""

import torch
from torch import Tensor

from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption
from tokencx_core.images import Photo, model_input
from tokencx_core.tasks import Pixels
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.inputs.file import Source
from tokencx_worker.models.loaded import load_model


class Vit:
    def __init__(self, context: RunContext, name: str, block: int | None) -> None:
        self.spec = spec = find_model(context.settings.home, name)
        if not spec.plain_vit:
            raise InvalidOption(f"{name} is no plain ViT, and has no patch tokens; use a ViT.")
        self._model = load_model(context.settings, spec)
        self.block = spec.block if block is None else block
        # A head that `models probe` added leaves the patch tokens as they were.
        weights = spec.bare_fingerprint or self._model.fingerprint
        self.source = Source(kind="vit", model=name, fingerprint=weights, block=self.block)
        self._vit = vit = self._model.network
        if not 1 <= self.block < vit.depth:
            raise InvalidOption(f"The block is {block}; use 1 to {vit.depth - 1} for {name}.")
        self.grid, self.prefix, self.side = vit.grid, vit.prefix, spec.photo_side
        self.bit_depth = spec.bit_depth

    def pixels(self, photo: Photo) -> Pixels:
        return model_input(photo, self.spec)

    def features(self, pixels: Pixels) -> Tensor:
        """Return one photo's tokens: [prefix + positions, channels]."""
        return ModelExplainer(self._model).tokens([pixels], self.block)[0]

    @torch.no_grad()
    def predictions(self, tokens: Tensor) -> Tensor:
        """Return the predicted class of each image, from [images, prefix + positions, channels]."""
        return self._vit.tail(tokens.to(self._vit.device), self.block)[0].argmax(dim=1)


def k_means(patches: Tensor, entries: int, seed: int) -> Tensor:
    """Return the cluster centres of [patches, channels], as [entries, channels]."""
    from sklearn.cluster import MiniBatchKMeans

    # Started at random patches: k-means++ takes longer than the whole fit.
    fit = MiniBatchKMeans(
        entries, init="random", n_init=1, batch_size=4096, max_iter=8, random_state=seed
    )
    return torch.from_numpy(fit.fit(patches.numpy()).cluster_centers_).float()
