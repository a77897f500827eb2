"""The worker's messages name commands and flags. A notebook has methods and keywords for them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, TokencxError, error_with

Options = TypeVar("Options", bound=BaseModel)

_REWORDED = {
    r"`tokencx banks build [^`]*--kind place[^`]*`": "`Explainer.fit(photos, kind='place')`",
    r"`tokencx banks build[^`]*`": "`Explainer.fit`",
    r"`tokencx models probe`": "`Explainer.save` and then `tokencx models probe`",
    r"(?<![\w-])--([a-z][a-z-]*)(?=[^`]*(`[^`]*`[^`]*)*$)": r"\1=",  # outside a command
    r"activation= (softmax|sigmoid|regression)": r"activation='\1'",
    r"-(?=[a-z-]+=)": "_",
    r"No file (give|name)s": r"The model does not \1",
}


def reworded(text: str) -> str:
    for old, new in _REWORDED.items():
        text = re.sub(old, new, text)
    return text


def warning_of(notes: Iterable[str], spec: ModelSpec) -> str:
    """`models add` prints the preprocessing above its notes, and here they must tell it."""
    crop = round(spec.size[0] / spec.crop.resize[0], 3) if spec.crop else 0
    used = f"input_size={spec.size}, mean={spec.mean}, std={spec.std}, crop={crop}"
    return " ".join(map(reworded, notes)).replace("the one shown", used)


def checked(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    try:
        return kind.model_validate(keywords)
    except ValidationError as error:
        first, known = error.errors()[0], ", ".join(kind.model_fields)
        cause = f"use {known}" if first["type"] == "extra_forbidden" else first["msg"]
        raise InvalidOption(f"The keyword {first['loc'][0]!r} is not valid: {cause}.") from None


@contextmanager
def rewording() -> Iterator[None]:
    try:
        yield
    except TokencxError as error:
        if (detail := reworded(error.detail)) == error.detail:
            raise
        raise error_with(error.code, detail) from error.__cause__
