"""The options of a concept test."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from tokencx_core.errors import InvalidOption, option
from tokencx_core.schemas.task import Flag, Seed, TaskOptions

_BANK_CONCEPT = re.compile(r"[^=]+:[\s0-9,]+")
_CONCEPT_FLAG = Flag(
    "--concept",
    metavar="NAME=DIR|LABEL:ID",
    type=list[str],
    help="Test a concept of this name, with at least 10 examples in this folder; or a bank's "
    "concept of the class (LABEL:0,2 for two as one), which is cut from --images and pasted on "
    "random photos. You may repeat it, for up to 20 concepts.",
)


class ConceptTestOptions(TaskOptions):
    target: str | int = Field(description="Test the class with this index, synset or label.")
    concepts: Annotated[dict[str, Path], _CONCEPT_FLAG] = Field(
        {}, description="This maps each concept's name to a folder with at least 10 examples."
    )
    bank_concepts: Annotated[list[str], Flag("--concept", hidden=True)] = Field(
        [],
        max_length=20,
        description="Test these concepts of the class in a bank, each given as `LABEL:ID` or "
        "`LABEL:ID,ID`. They are cut from the class's photos and pasted on random photos.",
    )
    bank: str | None = Field(None, description="Use this bank instead of the model's active one.")
    random: Path = Field(
        description="This folder holds at least 20 varied photos without the concepts."
    )
    save: bool = Field(
        False, description="Keep the concepts with the model, so that explanations can map them."
    )
    seed: Seed = 0

    @model_validator(mode="before")
    @classmethod
    def _split_list(cls, given: Any) -> Any:
        """The command line gives both kinds of concept in one list of texts."""
        if not isinstance(given, dict) or not isinstance(given.get("concepts"), list):
            return given
        folders, from_bank = dict[str, Path](), []
        for text in map(str, given["concepts"]):
            name, _, folder = text.partition("=")
            if _BANK_CONCEPT.fullmatch(text):
                from_bank.append(text)
            elif not folder:
                raise InvalidOption(
                    f"{option('concepts')} {text[:200]!r} is not NAME=DIR, as in "
                    "striped=photos/stripes, nor a bank's LABEL:ID."
                )
            elif name in folders:
                raise InvalidOption(f"Two concepts are named {name!r}; give each its own name.")
            else:
                folders[name] = Path(folder).expanduser()  # no shell expands a tilde after "="
        return given | {"concepts": folders} | ({"bank_concepts": from_bank} if from_bank else {})
