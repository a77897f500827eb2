"""The optional library transformers, and its own model on a checkpoint's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from tokencx_core.errors import InvalidSetting, UnsupportedModel, option
from tokencx_worker.models.checkpoint import Checkpoint


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def has_siglip() -> bool:
    return has_transformers() and find_spec("sentencepiece") is not None


def require_siglip(purpose: str) -> None:
    if not has_siglip():
        raise InvalidSetting(
            f"{purpose} transformers and sentencepiece; install them with: "
            "pip install '.[siglip]' in tokencx's folder"
        )


def is_spelt_in_bytes(pieces: list[str]) -> bool:
    """SigLIP's tokenizer has no unknown token: it spells a letter that it lacks in bytes."""
    return any(piece.startswith("<0x") for piece in pieces)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, which would list every weight that a load leaves over."""
    import transformers
    from transformers import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def transformers_model(class_name: str, checkpoint: Checkpoint) -> Any:
    """Frozen. Only a class of transformers itself is built, and never a repository's own code."""
    with quiet_transformers() as transformers:
        kind: Any = getattr(transformers, class_name, None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise UnsupportedModel(
                f"transformers has no {class_name[:80]}, and tokencx runs no code of a repository; "
                "load the model yourself, and save it with tokencx.Explainer(model).save()."
            )
        model, report = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(dict(checkpoint.config)),
            state_dict=dict(checkpoint.weights),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    unfit = {*report["missing_keys"], *report["unexpected_keys"]}
    if unfit := unfit | {name for name, *_ in report["mismatched_keys"]}:
        raise UnsupportedModel(
            f"The weights and config.json disagree on {len(unfit)} tensors, such as {min(unfit)}; "
            "save the whole model again with save_pretrained(). If the output does not depend on "
            f"one, name it with {option('ignore')}."
        )
    return model.eval().requires_grad_(False)
