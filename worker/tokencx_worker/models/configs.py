"""The JSON files beside a checkpoint."""

import json
from pathlib import Path
from typing import Any

from tokencx_core.errors import UnsupportedModel


def read_json(path: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())  # finds the encoding itself
    except ValueError as error:
        raise UnsupportedModel(f"{path.name} is not valid JSON ({error}); correct it.") from None
    if not isinstance(fields, dict):
        raise UnsupportedModel(f"{path.name} is not a JSON object; correct it.")
    return fields


def read_preprocessor(folder: Path) -> dict[str, Any]:
    """transformers prefers the config that is nested in a processor's."""
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")
