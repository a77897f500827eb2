"""Which activation turns a model's outputs into probabilities, by its config."""

from collections.abc import Mapping
from typing import Any

from tokencx_core.catalog import Activation
from tokencx_core.errors import UnsupportedModel, option

_PROBLEM_TYPES: dict[str, Activation] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "regression",
}


def choose_activation(
    outputs: int, given: Activation | None, config: Mapping[str, Any]
) -> tuple[Activation, list[str]]:
    """For a head of so many outputs, and notes on what was assumed."""
    if given:
        return given, []
    if problem := config.get("problem_type"):
        if str(problem) not in _PROBLEM_TYPES:
            raise UnsupportedModel(
                f"The config's problem_type is {problem!r}, which is none of "
                f"{', '.join(_PROBLEM_TYPES)}; give {option('activation')}."
            )
        if outputs > 1 or _PROBLEM_TYPES[problem] != "softmax":
            return _PROBLEM_TYPES[problem], []
    if outputs == 1:
        return "sigmoid", [
            "The head has one output, which is assumed to be the logit of a sigmoid. "
            f"If it is a value, use {option('activation', 'regression')}."
        ]
    return "softmax", [
        "No file gives the activation, so a softmax is assumed. "
        f"For a multi-label model or a regression, see {option('activation')}."
    ]
