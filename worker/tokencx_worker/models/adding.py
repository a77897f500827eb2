"""`models add`: read a source, convert it and store it."""

from pathlib import Path

from tokencx_core.catalog import ModelSpec, find_model, model_folder
from tokencx_core.errors import UnsupportedModel
from tokencx_core.models import check_name, storing, write_spec
from tokencx_core.writes import writing
from tokencx_worker.engine.networks.cuts import CannotCut
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import ConvertedModel, convert
from tokencx_worker.models.feature_maps import with_stage
from tokencx_worker.models.loading import WEIGHTS_FILE, load_network, save_weights
from tokencx_worker.models.sources import read_source


def add_model(home: Path, name: str, source: str, choices: Choices | None = None) -> ConvertedModel:
    check_name(home, name)
    model = convert(name, read_source(source, choices), choices)
    with storing(home, model.spec) as folder:
        save_weights(model.weights, folder / WEIGHTS_FILE)
    return model


def give_concepts(home: Path, name: str) -> ModelSpec:
    """Choose the feature map of a network that has none. Any other model stays as it is."""
    spec = find_model(home, name)
    if spec.has_concepts:
        return spec
    try:
        spec, _ = with_stage(spec, load_network(home, spec), None)
    except CannotCut as cause:
        raise UnsupportedModel(
            f"{name} can have no concepts, since it {cause}; use a method such as grad_cam."
        ) from cause
    with writing(folder := model_folder(home, name)):
        write_spec(folder, spec)
    return spec
