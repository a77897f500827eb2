"""`tokencx models`: add, list, probe and remove."""

import json
import math
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tokencx.cli.terminal import Device, Home, print_table, reporting, say
from tokencx_core.errors import InvalidOption, TokencxError

if TYPE_CHECKING:
    from tokencx_core.catalog import ModelSpec

app = typer.Typer(help="Add your own models, and give a backbone a head.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="This is the model's name in tokencx.")]
_OVERRIDES = "In place of what the source's files say"
Activation = Literal["softmax", "sigmoid", "regression"]
HeadActivation = Literal[
    "relu", "gelu", "tanh", "silu", "leaky_relu", "elu", "mish", "hard_swish", "sigmoid", "none"
]
_ACTIVATION = (
    "This says what the outputs mean: softmax for classes that exclude each other, sigmoid for "
    "one logit or a multi-label model, and regression for values."
)
_BIT_DEPTH = (
    "The model takes 16-bit photos to have this depth, such as 12 if it was trained on values "
    "divided by 4095."
)


def _override(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=_OVERRIDES, show_default=False, **more)


@app.command()
def add(
    name: Name,
    source: Annotated[
        str,
        typer.Option(
            "--from",
            help="Take the weights from this timm name, hub repository, folder or file. A "
            "folder may be a training run's, or a LoRA adapter's. A .pt, .pth, .ckpt or .bin file "
            "is read with torch.load(weights_only=True).",
        ),
    ],
    revision: Annotated[
        str | None, typer.Option(help="Take this branch, tag or commit of a hub repository.")
    ] = None,
    block: Annotated[
        int | None,
        typer.Option(
            help="Banks read the tokens that leave this block, counted from 1.",
            show_default="3/4 of a ViT's depth; else the last map of about 14 x 14",
        ),
    ] = None,
    labels: Annotated[
        Path | None,
        _override(
            "Read the classes' labels from this file. It has one label a line, in the order "
            "of the outputs, or maps indices to labels as CSV, JSON or YAML. One "
            "logit takes its own label, or those of the targets 0 and 1. For CLIP and SigLIP, "
            "the labels make a zero-shot classifier."
        ),
    ] = None,
    architecture: Annotated[
        str | None,
        _override("Load the weights into this timm model."),
    ] = None,
    heads: Annotated[
        int | None,
        _override(
            "The model has this many attention heads. Where no source says, one is assumed "
            "for every 64 channels.",
            min=1,
        ),
    ] = None,
    input_size: Annotated[
        str | None,
        _override(
            "The input has this size in pixels, such as 224, or height by width as 256x128. "
            "It is rounded down to whole patches."
        ),
    ] = None,
    mean: Annotated[
        str | None,
        _override(
            "Subtract these means from red, green and blue, such as 0.485,0.456,0.406 for "
            "pixels from 0 to 1. A model for grey photos takes one number."
        ),
    ] = None,
    std: Annotated[
        str | None, _override("Divide by these standard deviations, which are written like --mean.")
    ] = None,
    crop: Annotated[
        float | None,
        _override(
            "Keep this part of the shorter side, such as 0.875. With 0, the whole photo is resized."
        ),
    ] = None,
    pooling: Annotated[
        Literal["token", "mean", "max"] | None,
        _override("The head reads the class token, or the mean or the maximum over the photo."),
    ] = None,
    activation: Annotated[Activation | None, _override(_ACTIVATION)] = None,
    resample: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None,
        _override("Resize photos with this filter."),
    ] = None,
    choose_by: Annotated[
        Path | None,
        typer.Option(
            metavar="PHOTOS",
            help="Try the usual normalizations, crops and input sizes on these labelled photos, "
            "and take the most accurate. What you give as a flag is kept.",
        ),
    ] = None,
    bit_depth: Annotated[int | None, _override(_BIT_DEPTH, min=8, max=16)] = None,
    head_activation: Annotated[
        HeadActivation | None,
        _override(
            "The head has this activation function between its linear layers: relu, "
            "gelu, tanh, silu, leaky_relu, elu, mish, hard_swish, sigmoid or none. "
            "Weights do not record it, so relu is assumed, or tanh after a pooler.",
            metavar="NAME",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        _override(
            "Leave out this tensor or module, on which the output does not depend, such as a "
            "second head or state_dict_ema. You may repeat it."
        ),
    ] = None,
    base: Annotated[
        str | None, _override("Merge the adapter into this model, which is named like --from.")
    ] = None,
    head_from: Annotated[
        Path | None, typer.Option(help="Take the head's weights from this file.")
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            help="For a zero-shot model, put each label into this text in the place of {}. "
            "If you repeat it, the texts' embeddings are averaged.",
            show_default="a photo of a {}.",
        ),
    ] = None,
    home: Home = None,
) -> None:
    """Register a model, after checking it against plain autograd."""
    from tokencx_bank_store import BankStore
    from tokencx_core.models import check_name, set_bit_depth
    from tokencx_core.settings import load_settings

    place = load_settings(home=home).home
    check_name(place, name)
    size, means, stds = _size(input_size), _triple("mean", mean), _triple("std", std)
    if stds and min(stds) <= 0:
        raise InvalidOption(f"--std is {std!r}; use numbers above 0.")
    if crop and not 0.25 <= crop <= 1:
        raise InvalidOption(f"--crop is {crop}; use 0.25 to 1, or 0 for no crop.")
    from tokencx_core.datasets.class_names import read_labels
    from tokencx_worker.models.adding import add_model
    from tokencx_worker.models.checkpoint import Choices
    from tokencx_worker.passes import progress

    given = read_labels(labels) if labels else None
    choices = Choices(
        revision,
        architecture,
        heads,
        given,
        size,
        means,
        stds,
        crop,
        pooling,
        block,
        activation,
        resample=resample,
        head_activation=head_activation,
        ignore=ignore or (),
        base=base,
        head_from=head_from,
        prompts=prompt or (),
    )
    with reporting() if choose_by else nullcontext(progress.ignore) as on_progress:
        added = add_model(place, name, source, choices, choose_by, on_progress)
    spec = set_bit_depth(place, name, bit_depth) if bit_depth else added.spec
    typer.echo(f"Added {name}: {_shape(spec)}, {_head(spec)}.")
    typer.echo(f"Input: {_input(spec)}, {spec.resample}; mean {spec.mean}, std {spec.std}.")
    if added.error is not None:
        path = "fast" if spec.fast_path and spec.plain_vit else "general"
        typer.echo(f"The {path} path agrees with plain autograd within {added.error:.0e}.")
    for note in added.notes:
        say(f"note: {note}")
    if earlier := BankStore(place).names(name):
        say(f"note: The banks {', '.join(earlier)} are older, and fit only the same weights.")
    say(_next_step(spec))


@app.command("set")
def set_model(
    name: Name,
    activation: Annotated[Activation | None, typer.Option(help=_ACTIVATION)] = None,
    bit_depth: Annotated[int | None, typer.Option(help=_BIT_DEPTH, min=8, max=16)] = None,
    concepts: Annotated[
        bool,
        typer.Option("--concepts", help="Enable concepts for a CNN that was added without them."),
    ] = False,
    home: Home = None,
) -> None:
    """Change a setting of a model that you added. Its banks and saved concepts stay valid."""
    from tokencx_core.models import set_activation, set_bit_depth
    from tokencx_core.settings import load_settings

    place = load_settings(home=home).home
    if not (activation or bit_depth or concepts):
        raise InvalidOption(
            "There is nothing to set; give --activation, --bit-depth or --concepts."
        )
    if concepts:
        from tokencx_worker.models.adding import give_concepts

        typer.echo(f"{name} has concepts: {_shape(give_concepts(place, name))}.")
    if activation:
        typer.echo(f"{name} has {_head(set_activation(place, name, activation))} now.")
    if bit_depth:
        set_bit_depth(place, name, bit_depth)
        typer.echo(f"{name} reads 16-bit photos as {bit_depth} bits now.")
    say("Restart any server or worker that has loaded it.")


@app.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print every field as JSON.")] = False,
    home: Home = None,
) -> None:
    """Show the built-in models and your own."""
    from tokencx_core.catalog import BUILT_IN, find_model, model_names
    from tokencx_core.settings import load_settings

    place, rows, lines = load_settings(home=home).home, [], []
    for name in model_names(place):
        row: dict[str, Any] = {"name": name, "built_in": name in BUILT_IN}
        try:
            spec = find_model(place, name)
        except TokencxError as error:
            rows.append(row | {"error": error.detail})
            lines.append([name, error.detail, "", "", ""])
            continue
        source = spec.source or spec.repository or ""
        rows.append(
            spec.model_dump()
            | row
            | {
                "source": source,
                "classes": len(spec.classes),
                "activation": spec.activation if spec.has_head else None,
            }
        )
        origin = "built in" if name in BUILT_IN else source.partition("@")[0]
        lines.append([name, _shape(spec), _head(spec), _input(spec), origin])
    if as_json:
        typer.echo(json.dumps({"models": rows}, indent=2))
    else:
        print_table(["MODEL", "NETWORK", "HEAD", "INPUT", "SOURCE"], lines)


@app.command()
def probe(
    model: Name,
    folder: Annotated[
        Path,
        typer.Argument(help="Learn from these photos, in class folders or with a table of labels."),
    ],
    name: Annotated[
        str | None,
        typer.Option(help="Make a new model of this name, and leave the old one as it is."),
    ] = None,
    per_class: Annotated[
        int | None,
        typer.Option(help="Take at most this many photos from a class.", show_default="all"),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="This seed chooses the photos and the folds.")
    ] = 0,
    groups: Annotated[
        Path | None,
        typer.Option(help="Read further columns for each photo, such as its patient, from here."),
    ] = None,
    split_by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Keep photos with the same value in this column in one fold of the "
            "cross-validation. Near-duplicates always stay in one fold.",
        ),
    ] = None,
    activation: Annotated[
        Activation | None,
        typer.Option(
            help=f"{_ACTIVATION} A regression reads each photo's label as a number.",
            show_default="sigmoid if a photo has several labels, else softmax",
        ),
    ] = None,
    keep_crop: Annotated[
        bool,
        typer.Option(
            "--keep-crop",
            help="Keep the backbone's center crop. By default the new head sees the whole photo.",
        ),
    ] = False,
    device: Device = None,
    home: Home = None,
) -> None:
    """Fit a linear head to a frozen backbone. The folders' names become its labels."""
    from tokencx_core.settings import load_settings
    from tokencx_worker.models.probing import probe_model
    from tokencx_worker.validation.folds import FOLDS

    settings = load_settings(device=device, home=home)
    with reporting() as on_progress:
        done = probe_model(
            settings,
            model,
            folder,
            name=name,
            per_class=per_class,
            seed=seed,
            activation=activation,
            groups=groups,
            split_by=split_by,
            keep_crop=keep_crop,
            on_progress=on_progress,
        )
    typer.echo(f"{done.spec.name} has {_head(done.spec)} now, from {done.photos} photos.")
    measure, guess = {
        "softmax": ("accuracy", "the largest class"),
        "sigmoid": ("accuracy for each label", "each label's commoner answer"),
        "regression": ("explained variance", "the mean"),
    }[done.spec.activation]
    if done.accuracy is None:
        typer.echo(
            f"There is no held-out {measure}: all photos of a class are near-duplicates of each "
            "other, or in one group, so none of them can be held out."
        )
    else:
        typer.echo(
            f"Held-out {measure} over {FOLDS} folds: {done.accuracy:.1%} "
            f"({guess}: {done.baseline:.1%})."
        )
    say(_next_step(done.spec))


@app.command()
def remove(
    name: Name,
    everything: Annotated[
        bool, typer.Option("--all", help="Also delete its banks, concept names and saved concepts.")
    ] = False,
    home: Home = None,
) -> None:
    """Delete a model that you added. Its banks are kept, in case you add the same weights again."""
    import shutil

    from tokencx_bank_store.saved import SavedConcepts
    from tokencx_core.models import remove_model
    from tokencx_core.settings import load_settings

    place = load_settings(home=home).home
    remove_model(place, name)
    typer.echo(f"Removed {name}.")
    for folder in (place / "banks" / name, SavedConcepts(place).folder(name)):
        if folder.is_dir() and everything:
            shutil.rmtree(folder)
        elif folder.is_dir():
            say(f"Kept {folder}; delete it if you no longer need it.")


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:[xX\u00d7,]\s*([0-9]{1,4})\s*)?", text)
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 8 <= min(height, width) <= max(height, width) <= 2048:
        raise InvalidOption(f"--input-size is {text!r}; use 8 to 2048, as 224 or 256x128.")
    return height, width


def _triple(flag: str, text: str | None) -> tuple[float, float, float] | None:
    if text is None:
        return None
    try:
        values = [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
        red, green, blue = values * 3 if len(values) == 1 else values
    except ValueError:
        red = green = blue = math.nan
    if not all(abs(value) <= 1 for value in (red, green, blue)):
        raise InvalidOption(
            f"--{flag} is {text!r}; give one or three numbers on the scale of 0 to 1, "
            "as 0.485,0.456,0.406. Divide levels from 0 to 255 by 255."
        )
    return red, green, blue


def _shape(spec: "ModelSpec") -> str:
    if spec.stage:
        rows, columns = spec.grid
        return f"{spec.family}, read at block {spec.block} ({spec.stage.layer}, {rows} x {columns})"
    if not spec.plain_vit:
        return spec.family
    return f"ViT/{spec.patch_size}, width {spec.channels}, read at block {spec.block}"


def _head(spec: "ModelSpec") -> str:
    if not spec.has_head:
        return "no head"
    if spec.activation == "regression":
        return f"a regression of {spec.outputs} {'value' if spec.outputs == 1 else 'values'}"
    if spec.sides:
        return f"one logit, for {' or '.join(repr(info.label) for info in spec.classes)}"
    return f"{len(spec.classes)} classes{', multi-label' if spec.multi_label else ''}"


def _input(spec: "ModelSpec") -> str:
    seen = f"centre crop {spec.size[0] / spec.crop.resize[0]:.3g}" if spec.crop else "whole photo"
    return f"{spec.size[0]} x {spec.size[1]}, {seen}"


def _next_step(spec: "ModelSpec") -> str:
    if not spec.has_concepts:
        return f"Next: tokencx explain PHOTO --model {spec.name} --method grad_cam"
    kind = "" if spec.has_head else " --kind place"
    return f"Next: tokencx banks build PHOTOS --model {spec.name} --name first{kind} --activate"
