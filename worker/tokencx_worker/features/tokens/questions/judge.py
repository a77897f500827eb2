"""A classifier that had no part in choosing the tokens."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from tokencx_core.catalog import find_model
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass, option
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.inputs.file import TokenFile
from tokencx_worker.models.loaded import load_model


class Judge:
    def __init__(
        self,
        context: RunContext,
        name: str,
        file: TokenFile,
        concepts: Iterable[int],
        pairs: Sequence[str] = (),
    ) -> None:
        """A concept is the judge's class of the same name, unless a CONCEPT=CLASS pair says."""
        self.spec = spec = find_model(context.settings.home, name)
        if spec.activation == "regression":
            raise InvalidOption(f"{name} is a regression, and a judge needs classes; use another.")
        given = {}
        for pair in pairs:
            concept, sign, meant = pair.rpartition("=")
            if not sign:
                raise InvalidOption(f"{option('as')} is {pair[:80]!r}; write CONCEPT=CLASS.")
            given[file.concept(concept)] = spec.classes.of_folder(meant.strip()).class_id
        self.classes = {at: given[at] if at in given else self._class(file, at) for at in concepts}
        model = load_model(context.settings, spec)
        self.fingerprint, self._explainer = model.fingerprint, ModelExplainer(model)
        if file.source and file.source.fingerprint in (self.fingerprint, spec.bare_fingerprint):
            raise InvalidOption(
                f"{name} made these tokens, so it is no independent judge; use another model."
            )

    def logits(self, pictures: Sequence[Image.Image]) -> Tensor:
        """Return [pictures, classes]. Pictures are resized whole, as a crop would hide cells."""
        size, resample = self.spec.size[::-1], Image.Resampling[self.spec.resample.upper()]
        return self._explainer.logits([np.array(each.resize(size, resample)) for each in pictures])

    def label(self, concept: int) -> str:
        return self.spec.classes[self.classes[concept]].label

    def _class(self, file: TokenFile, concept: int) -> int:
        info = file.classes[concept]
        by_synset = info.synset and (self.spec.labels is None or info.synset in self.spec.labels)
        try:
            return self.spec.classes.of_folder(info.synset if by_synset else info.label).class_id
        except (UnknownClass, AmbiguousClass) as error:
            raise InvalidOption(
                f"Say which of {self.spec.name}'s classes is meant, with {option('as')} "
                f"'{file.title(concept)}=CLASS'. {error.message}"
            ) from None
