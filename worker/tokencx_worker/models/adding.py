"""`models add`: read a source, convert it and store it."""

from pathlib import Path

from tokencx_core.models import check_name, storing
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import ConvertedModel, convert
from tokencx_worker.models.loading import WEIGHTS_FILE, save_weights
from tokencx_worker.models.sources import read_source


def add_model(home: Path, name: str, source: str, choices: Choices | None = None) -> ConvertedModel:
    check_name(home, name)
    model = convert(name, read_source(source, choices), choices)
    with storing(home, model.spec) as folder:
        save_weights(model.weights, folder / WEIGHTS_FILE)
    return model
