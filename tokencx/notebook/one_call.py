"""`tokencx.explain`, which keeps a model prepared for as long as it lives and stays the same."""

from typing import Any
from weakref import WeakKeyDictionary

from tokencx.notebook.explainer import Explainer, ModelArguments, require_module

_prepared: WeakKeyDictionary[Any, tuple[object, Explainer]] = WeakKeyDictionary()


def explain(model: Any, image: Any, **arguments: Any) -> Any:
    """Which concepts a torch module sees in an image: an `Answer`, or for a batch a list of them.

    It takes the keywords of `Explainer` and of `Explainer.explain`. The first call prepares a copy
    of the model, which later calls use until the model changes.
    """
    require_module(model)
    about: Any = {
        name: arguments.pop(name) for name in ModelArguments.__annotations__ if name in arguments
    }
    state = repr(about), _state_of(model)
    if model not in _prepared or _prepared[model][0] != state:
        _prepared.pop(model, None)  # first, so that two copies are never held
        _prepared[model] = state, Explainer(model, **about)
    return _prepared[model][1].explain(image, **arguments)


def _state_of(model: Any) -> object:
    """A write through `.data` leaves a tensor's version as it was, and shows only in its sum."""
    tensors = [
        (name, t.data_ptr(), t.is_inference() or t._version, repr(t.detach().sum().item()))
        for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    layers = [(id(part), part.extra_repr(), *part._forward_hooks) for part in model.modules()]
    labels = getattr(getattr(model, "config", None), "id2label", None)
    return tensors, layers, repr((labels, getattr(model, "pretrained_cfg", None)))
