"""`tokencx tokens`: which discrete tokens carry a concept."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokencx.cli.terminal import Device, Home, print_table, reporting, say

if TYPE_CHECKING:
    from tokencx_worker.research.tokens.context import RunContext
    from tokencx_worker.research.tokens.extractor.run import ExtractorRun
    from tokencx_worker.research.tokens.inputs.file import TokenFile
    from tokencx_worker.research.tokens.pictures import Pictures

app = typer.Typer(
    no_args_is_help=True,
    help="Find the discrete tokens that carry a concept, in a generator or a ViT (CORTEX).",
)


class Extractor(StrEnum):
    convolutional = "convolutional"
    residual = "residual"
    transformer = "transformer"


class Size(StrEnum):
    small = "small"
    published = "published"


class PixelRange(StrEnum):
    signed = "signed"
    unit = "unit"


Folders = Annotated[
    Path,
    typer.Argument(help="Encode these photos, which have one folder or label for each concept."),
]
NewFile = Annotated[Path, typer.Option(help="Write the token file to this path.")]
PerClass = Annotated[
    int | None,
    typer.Option(min=1, help="Take at most this many images of a concept.", show_default="all"),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, help="This seed decides everything that is random.")
]
RunFolder = Annotated[
    Path, typer.Argument(metavar="RUN", help="Read the run in this folder, which train wrote.")
]
Concepts = Annotated[
    list[str] | None,
    typer.Option(help="Take only this concept. You may repeat it.", show_default="all"),
]
Top = Annotated[
    int, typer.Option(min=1, help="An image is explained by this many of its highest positions.")
]
Keep = Annotated[int, typer.Option(min=1, help="Keep this many tokens in a concept's set.")]
Samples = Annotated[
    int, typer.Option(min=1, help="Average the gradient over this many draws of noise.")
]
Noise = Annotated[
    float,
    typer.Option(
        min=0,
        max=10,
        help="The noise's deviation is this share of the range of the image's embedding.",
    ),
]
Pairs = Annotated[
    list[str] | None,
    typer.Option(
        "--as",
        help="Write CONCEPT=CLASS where the judge has another name for a concept. You may "
        "repeat it.",
    ),
]
Photos = Annotated[
    Path | None,
    typer.Option(
        help="The token file's photos lie in this folder.", show_default="as in the token file"
    ),
]
Decoder = Annotated[
    str | None,
    typer.Option(help="Decode tokens with this VQModel.", show_default="as in the token file"),
]
ReportFolder = Annotated[
    Path | None,
    typer.Option(help="Write the JSON and the report into this folder.", show_default="RUN"),
]


@app.command()
def from_vit(
    folder: Folders,
    model: Annotated[str, typer.Option(help="Take the patch tokens of this ViT.")],
    out: NewFile,
    entries: Annotated[
        int, typer.Option(min=2, help="Give the codebook this many entries.")
    ] = 1024,
    block: Annotated[
        int | None,
        typer.Option(
            help="Read the tokens that leave this block, counted from 1.",
            show_default="the evidence block",
        ),
    ] = None,
    per_class: PerClass = None,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Make a token file with a k-means codebook on a ViT's patch tokens. It resumes."""
    from tokencx_worker.research.tokens.inputs import encoding

    options: dict[str, Any] = {"entries": entries, "per_class": per_class, "seed": seed}
    with _context(device, home) as context:
        file = encoding.from_vit(context, folder, out, model, block=block, **options)
    _made(file, out)


@app.command()
def from_vq(
    folder: Folders,
    vq: Annotated[
        str,
        typer.Option(
            help="Load the VQModel from its own or a pipeline's folder, or from "
            "OWNER/NAME/SUBFOLDER on the hub. Only safetensors weights are read."
        ),
    ],
    out: NewFile,
    size: Annotated[
        int,
        typer.Option(
            min=1, max=2048, help="Resize each photo's middle square to this many pixels a side."
        ),
    ] = 256,
    pixel_range: Annotated[
        PixelRange | None,
        typer.Option(
            help="The VQModel takes pixels from -1 to 1 (signed), or from 0 to 1 (unit).",
            show_default="signed; unit for aMUSEd",
        ),
    ] = None,
    per_class: PerClass = None,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Make a token file with a diffusers VQModel. It resumes."""
    from tokencx_worker.research.tokens.inputs import encoding

    options: dict[str, Any] = {"size": size, "per_class": per_class, "seed": seed}
    options["pixel_range"] = pixel_range and pixel_range.value
    with _context(device, home) as context:
        file = encoding.from_vq(context, folder, out, vq, **options)
    _made(file, out)


@app.command()
def encode(
    folder: Annotated[Path, typer.Argument(help="Use the photos in this folder, at any depth.")],
    like: Annotated[
        Path,
        typer.Option(help="Use the codebook of this token file, which from-vit or from-vq made."),
    ],
    out: NewFile,
    device: Device = None,
    home: Home = None,
) -> None:
    """Encode more photos, such as neutral ones, with the same codebook. It resumes."""
    from tokencx_worker.research.tokens.inputs.encoding import encode_like

    with _context(device, home) as context:
        file = encode_like(context, folder, out, like)
    _made(file, out)


@app.command()
def train(
    tokens: Annotated[
        Path, typer.Argument(help="Train on this token file, which must have labels.")
    ],
    out: Annotated[
        Path, typer.Option(help="Keep the run in this folder, which the other commands take.")
    ],
    extractor: Annotated[
        Extractor, typer.Option(help="Train this kind of network.")
    ] = Extractor.convolutional,
    size: Annotated[
        Size,
        typer.Option(
            help="Train a small network, or one of the published size, which wants a GPU."
        ),
    ] = Size.small,
    concept: Concepts = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="Train for this many epochs.", show_default="20; published 80"),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=2, help="Train on this many images a step.", show_default="32; published 512"
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            min=1e-9,
            max=1,
            help="Start from this learning rate.",
            show_default="0.01; published 0.001",
        ),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Train the extractor that tells concepts from tokens. Run it again to resume."""
    from tokencx_worker.research.tokens.extractor import training
    from tokencx_worker.research.tokens.extractor.run import TrainingPlan

    plan = TrainingPlan.of(
        extractor=extractor.value, size=size.value, epochs=epochs, batch=batch, rate=rate, seed=seed
    )
    with _context(device, home) as context:
        run = training.train(context, tokens, out, plan, concept or ())
    _report("train", run, training.describe(run), None, None)


@app.command()
def image(
    folder: RunFolder,
    images: Annotated[
        list[str],
        typer.Argument(
            help="Explain these images. Each is a number or a name in the token file, or a new "
            "photo."
        ),
    ],
    concept: Annotated[
        str | None,
        typer.Option(help="Explain this concept.", show_default="its own, or the predicted"),
    ] = None,
    top: Top = 20,
    samples: Samples = 20,
    noise: Noise = 0.2,
    seed: Seed = 0,
    photos: Photos = None,
    vq: Decoder = None,
    out: ReportFolder = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Score each token of an image."""
    from tokencx_worker.research.tokens.questions.images import explain_images
    from tokencx_worker.research.tokens.questions.importance import Scoring

    scoring = Scoring(top, samples=samples, noise=noise, seed=seed)
    with _open(folder, photos, vq, device, home) as (run, pictures):
        results = explain_images(run, images, concept, scoring)
    rows = [(each["name"], each["concept"], _first(each["top"])) for each in results["images"]]
    print_table(("image", "concept", "first tokens"), rows)
    _report("image", run, results, pictures, out)


@app.command()
def concepts(
    folder: RunFolder,
    concept: Concepts = None,
    top: Top = 20,
    keep: Keep = 100,
    samples: Samples = 20,
    noise: Noise = 0.2,
    seed: Seed = 0,
    photos: Photos = None,
    vq: Decoder = None,
    out: ReportFolder = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Find each concept's token set, beside its most frequent tokens."""
    from tokencx_worker.research.tokens.questions.importance import Scoring, explain_concepts

    with _open(folder, photos, vq, device, home) as (run, pictures):
        results = explain_concepts(run, concept or (), Scoring(top, keep, samples, noise, seed))
    print_table(
        ("concept", "first tokens", "most frequent"),
        [(c["concept"], _first(c["tokens"]), _first(c["frequent"])) for c in results["concepts"]],
    )
    _report("concepts", run, results, pictures, out)


@app.command()
def show(
    folder: RunFolder,
    tokens: Annotated[
        list[int], typer.Argument(help="Show the tokens with these indices in the codebook.")
    ],
    photos: Photos = None,
    vq: Decoder = None,
    out: ReportFolder = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Show tokens, decoded and by their nearest real patches."""
    from tokencx_worker.research.tokens.questions.images import describe_tokens

    with _open(folder, photos, vq, device, home) as (run, pictures):
        results = describe_tokens(run, pictures, tokens)
    _report("show", run, results, pictures, out)


@app.command()
def search(
    folder: RunFolder,
    concept: Annotated[str, typer.Option(help="Edit the region until it expresses this concept.")],
    image: Annotated[
        list[str] | None,
        typer.Option(help="Start from the image with this number or name. You may repeat it."),
    ] = None,
    images: Annotated[
        int,
        typer.Option(
            min=1, help="Without --image, start from this many test images of other concepts."
        ),
    ] = 10,
    region: Annotated[
        tuple[int, int, int, int] | None,
        typer.Option(
            metavar="ROW COLUMN ROWS COLUMNS",
            help="Edit these cells of the grid.",
            show_default="the middle 4 x 4",
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Search for this many steps.")] = 500,
    rate: Annotated[
        float, typer.Option(min=1e-9, max=100, help="Search at this learning rate.")
    ] = 0.1,
    temperature: Annotated[
        float, typer.Option(min=0.01, max=100, help="The Gumbel-softmax has this temperature.")
    ] = 1.0,
    penalty: Annotated[
        float,
        typer.Option(min=0, max=1e6, help="Penalise the embedding's mean square with this weight."),
    ] = 0.0,
    judge: Annotated[str | None, typer.Option(help="Let this classifier score the edits.")] = None,
    pairs: Pairs = None,
    seed: Seed = 0,
    photos: Photos = None,
    vq: Decoder = None,
    out: ReportFolder = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Search the codebook for a concept with Gumbel-softmax, and with the continuous baseline."""
    from tokencx_worker.research.tokens.questions.search import Search, search_codebook

    plan = Search(region, steps, rate, temperature, penalty, seed)
    with _open(folder, photos, vq, device, home) as (run, pictures):
        results = search_codebook(run, pictures, concept, plan, image or images, judge, pairs or ())
    print_table(
        ("change in probability", "gumbel", "continuous"),
        [
            (f"{row['of']}, by the {row['by']}", _text(row["gumbel"]), _text(row["continuous"]))
            for row in results["changes"]
        ],
    )
    _report("search", run, results, pictures, out)


@app.command()
def check(
    folder: RunFolder,
    judge: Annotated[
        str,
        typer.Option(
            help="Let this classifier judge. It must not be the one that made the tokens."
        ),
    ],
    mask: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            help="Mask this many positions of each image. You may repeat it.",
            show_default="5, 20, 50",
        ),
    ] = None,
    concept: Concepts = None,
    per_class: PerClass = None,
    pairs: Pairs = None,
    top: Top = 20,
    keep: Keep = 100,
    samples: Samples = 20,
    noise: Noise = 0.2,
    seed: Seed = 0,
    photos: Photos = None,
    vq: Decoder = None,
    out: ReportFolder = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Mask the chosen tokens of test images, against baselines of equal area. It resumes."""
    from tokencx_worker.research.tokens.questions import masking
    from tokencx_worker.research.tokens.questions.importance import Scoring

    with _open(folder, photos, vq, device, home) as (run, pictures):
        results = masking.check(
            run,
            pictures,
            judge,
            Scoring(top, keep, samples, noise, seed),
            sizes=mask or (),
            concepts=concept or (),
            per_concept=per_class,
            pairs=pairs or (),
        )

    def rows() -> Iterator[tuple[object, ...]]:
        for level in results["levels"]:
            for name, row in level["methods"].items():
                cells = map(_text, row["probability"].values())
                yield level["size"] or "token set", name, f"{row['area']:.1f}", *cells

    print_table(("mask", "method", "area", "drop in probability", "chosen minus it"), [*rows()])
    _report("check", run, results, pictures, out)


@app.command()
def bias(
    folder: RunFolder,
    neutral: Annotated[Path, typer.Argument(help="Count in this token file of neutral images.")],
    group: Annotated[
        list[str] | None,
        typer.Option(
            help="Compare this concept. Give the flag twice.", show_default="the run's two"
        ),
    ] = None,
    null: Annotated[
        Path | None,
        typer.Option(
            help="This token file of unrelated images shows how common the sets are without either "
            "concept."
        ),
    ] = None,
    top: Top = 5,
    keep: Keep = 10,
    samples: Samples = 20,
    noise: Noise = 0.2,
    seed: Seed = 0,
    photos: Photos = None,
    vq: Decoder = None,
    out: ReportFolder = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Count two groups' tokens in neutral images, and say whether those lean to one group."""
    from tokencx_worker.research.tokens.questions.bias import measure_bias
    from tokencx_worker.research.tokens.questions.importance import Scoring

    scoring = Scoring(top, keep, samples, noise, seed)
    with _open(folder, photos, vq, device, home) as (run, pictures):
        results = measure_bias(run, neutral, null, group or (), scoring)
    print_table(
        ("images", "n", " : ".join(each["concept"] for each in results["groups"]), "delta"),
        [
            (name.replace("_", " "), row["images"], _text(row["ratio"]), _text(row["delta"]))
            for name, row in {"neutral": results["neutral"], **results["nulls"]}.items()
        ],
    )
    say(f"Verdict: {results['verdict']}{f', to {to}' if (to := results['leans_to']) else ''}.")
    _report("bias", run, results, pictures, out)


@contextmanager
def _context(device: str | None, home: Path | None) -> Iterator["RunContext"]:
    from tokencx_core.settings import load_settings
    from tokencx_worker.research.tokens.context import RunContext

    settings = load_settings(device=device, home=home)
    with reporting() as on_progress:
        yield RunContext(settings, on_progress)


@contextmanager
def _open(
    folder: Path, photos: Path | None, vq: str | None, device: str | None, home: Path | None
) -> Iterator[tuple["ExtractorRun", "Pictures"]]:
    from tokencx_worker.research.tokens.extractor.run import ExtractorRun
    from tokencx_worker.research.tokens.pictures import Pictures

    with _context(device, home) as context:
        run = ExtractorRun.open(context, folder)
        yield run, Pictures(context, run.file, photos, vq)


def _made(file: "TokenFile", out: Path) -> None:
    from tokencx_worker.research.tokens.report import costs

    rows, columns = file.grid
    say(f"{len(file.tokens)} images of {rows} x {columns} tokens, out of {len(file.codebook)}.")
    for line in costs(file.quantisation):
        say(line)
    typer.echo(out)


def _report(
    kind: str,
    run: "ExtractorRun",
    results: dict[str, Any],
    pictures: "Pictures | None",
    out: Path | None,
) -> None:
    from tokencx_worker.research.tokens.report import trust, write_report

    say(trust(run))
    typer.echo(write_report(kind, run, results, pictures, out or run.folder))


def _first(rows: list[dict[str, Any]]) -> str:
    return " ".join([*dict.fromkeys(str(row["token"]) for row in rows)][:8])


def _text(estimate: dict[str, Any] | None) -> str:
    from tokencx_worker.research.tokens.report import estimate_text

    return estimate_text(estimate)
