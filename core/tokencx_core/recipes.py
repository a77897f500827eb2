"""The kinds, recipes and objectives that a build may name. The engine holds what they compute."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from tokencx_core.errors import InvalidOption, option

if TYPE_CHECKING:
    from tokencx_core.catalog import ModelSpec

RecipeName = Literal["published", "balanced", "parts", "smooth_parts"]
DEFAULT_RECIPE: RecipeName = "smooth_parts"

BankKind = Literal["token_cx", "place"]
Objective = Literal["plain", "gram", "kl"]  # of a PLACE bank
Scope = Literal["classes", "all"]  # a basis for each class, or one for all photos

_OWN_OPTIONS = {
    "token_cx": ("recipe", "borrow"),
    "place": ("objective", "scope", "group", "importance"),
}


def check_kind(spec: "ModelSpec", options: Mapping[str, object]) -> None:
    """Raise unless a build's options suit its kind and its model. None is an option left out."""
    if options["kind"] == "token_cx" and not spec.has_head:
        raise InvalidOption(
            f"{spec.name} has no head, which a Token-CX bank needs; build label-free concepts "
            f"with {option('kind', 'place')}, or give it a head with `tokencx models probe`."
        )
    for kind, names in _OWN_OPTIONS.items():
        for name in names:
            if kind != options["kind"] and options.get(name) is not None:
                raise InvalidOption(
                    f"The option {option(name)} is for banks of kind {kind}; leave it out, or give "
                    f"{option('kind', kind)}."
                )
    for name, value in (("objective", "kl"), ("scope", "classes")):
        if options.get(name) == value and not spec.has_head:
            raise InvalidOption(
                f"The {name} {value} needs a head, which {spec.name} lacks; leave that option "
                "out, or run `tokencx models probe` first."
            )
