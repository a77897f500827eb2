"""`models add`: read a source, convert it and store it."""

from dataclasses import replace
from pathlib import Path

from tokencx_core.catalog import ModelSpec, find_model, model_folder
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_core.models import check_name, storing, write_spec
from tokencx_core.writes import writing
from tokencx_worker.engine.networks.cuts import CannotCut
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import ConvertedModel, convert
from tokencx_worker.models.feature_maps import with_stage
from tokencx_worker.models.loading import WEIGHTS_FILE, load_network, save_weights
from tokencx_worker.models.preprocessing_search import choose_preprocessing, written
from tokencx_worker.models.sources import read_source
from tokencx_worker.passes.progress import OnProgress, ignore


def add_model(
    home: Path,
    name: str,
    source: str,
    choices: Choices | None = None,
    choose_by: Path | None = None,
    on_progress: OnProgress = ignore,
) -> ConvertedModel:
    """Convert a source and store it. Raise if its preprocessing would be a guess.

    Args:
        home: Where the model is stored.
        name: Its name there.
        source: A timm name, a hub repository, a folder or a file.
        choices: What the user says in place of the source's files.
        choose_by: Labelled photos, by whose accuracy the preprocessing is chosen.
        on_progress: Receives the progress of that choice.
    """
    check_name(home, name)
    choices = choices or Choices()
    model = convert(name, checkpoint := read_source(source, choices), choices)
    if choose_by:
        choices, notes = choose_preprocessing(model, choices, choose_by, on_progress)
        model = convert(name, checkpoint, choices)
        model = replace(model, notes=(*notes, *model.notes))
    if model.unknown:
        raise _unknown_preprocessing(model)
    with storing(home, model.spec) as folder:
        save_weights(model.weights, folder / WEIGHTS_FILE)
    return model


def _unknown_preprocessing(model: ConvertedModel) -> InvalidOption:
    spec = model.spec
    usual = {
        "mean": written(spec.mean),
        "std": written(spec.std),
        "input_size": spec.input_size,
    }
    example = " ".join(option(name, usual[name]) for name in model.unknown)
    other = f" Or give {option('choose_by', 'PHOTOS')} to choose by accuracy on labelled photos."
    return InvalidOption(
        "No file says how this model's photos were preprocessed, and a wrong guess gives wrong "
        f"answers. Give the values of its training, as in {example}, and {option('crop')} if it "
        f"saw center crops.{other if spec.has_head else ''}"
    )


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
