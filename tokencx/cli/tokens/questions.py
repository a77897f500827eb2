"""The commands that ask a trained extractor about its tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tokencx.cli.terminal import Device, Home, Seed, print_table, say
from tokencx.cli.tokens.options import (
    Concepts,
    Decoder,
    Keep,
    Noise,
    Pairs,
    PerClass,
    Photos,
    ReportFolder,
    RunFolder,
    Samples,
    Top,
)
from tokencx.cli.tokens.runs import opened_run, report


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
    from tokencx_worker.features.tokens.questions.images import explain_images
    from tokencx_worker.features.tokens.questions.importance import Scoring

    scoring = Scoring(top, samples=samples, noise=noise, seed=seed)
    with opened_run("image", folder, out, photos, vq, device, home) as (run, pictures):
        results = explain_images(run, images, concept, scoring)
    rows = [(each["name"], each["concept"], _first(each["top"])) for each in results["images"]]
    print_table(("image", "concept", "first tokens"), rows)
    report("image", run, results, pictures, out)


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
    """Find each concept's token set, and compare it with its most frequent tokens."""
    from tokencx_worker.features.tokens.questions.importance import Scoring, explain_concepts

    with opened_run("concepts", folder, out, photos, vq, device, home) as (run, pictures):
        results = explain_concepts(run, concept or (), Scoring(top, keep, samples, noise, seed))
    print_table(
        ("concept", "first tokens", "most frequent"),
        [(c["concept"], _first(c["tokens"]), _first(c["frequent"])) for c in results["concepts"]],
    )
    report("concepts", run, results, pictures, out)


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
    """Show each token as a decoded picture, and with its nearest real patches."""
    from tokencx_worker.features.tokens.questions.images import describe_tokens

    with opened_run("show", folder, out, photos, vq, device, home) as (run, pictures):
        results = describe_tokens(run, pictures, tokens)
    report("show", run, results, pictures, out)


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
    from tokencx_worker.features.tokens.questions.search import Search, search_codebook

    plan = Search(region, steps, rate, temperature, penalty, seed)
    with opened_run("search", folder, out, photos, vq, device, home) as (run, pictures):
        results = search_codebook(run, pictures, concept, plan, image or images, judge, pairs or ())
    print_table(
        ("change in probability", "gumbel", "continuous"),
        [
            (f"{row['of']}, by the {row['by']}", _text(row["gumbel"]), _text(row["continuous"]))
            for row in results["changes"]
        ],
    )
    report("search", run, results, pictures, out)


def check(
    folder: RunFolder,
    judge: Annotated[
        str,
        typer.Option(
            help="Score the masked images with this classifier. It must not be the model "
            "that made the tokens."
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
    """Mask the chosen tokens of test images, and compare with baselines. Run it again to resume."""
    from tokencx_worker.features.tokens.questions import masking
    from tokencx_worker.features.tokens.questions.importance import Scoring

    with opened_run("check", folder, out, photos, vq, device, home) as (run, pictures):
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
    report("check", run, results, pictures, out)


def bias(
    folder: RunFolder,
    neutral: Annotated[
        Path, typer.Argument(help="Count the tokens in this token file of neutral images.")
    ],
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
    """Count two groups' tokens in neutral images, and test whether the images favour one group."""
    from tokencx_worker.features.tokens.questions.bias import measure_bias
    from tokencx_worker.features.tokens.questions.importance import Scoring

    scoring = Scoring(top, keep, samples, noise, seed)
    with opened_run("bias", folder, out, photos, vq, device, home) as (run, pictures):
        results = measure_bias(run, neutral, null, group or (), scoring)
    print_table(
        ("images", "n", " : ".join(each["concept"] for each in results["groups"]), "delta"),
        [
            (name.replace("_", " "), row["images"], _text(row["ratio"]), _text(row["delta"]))
            for name, row in {"neutral": results["neutral"], **results["nulls"]}.items()
        ],
    )
    say(f"Verdict: {results['verdict']}{f', to {to}' if (to := results['leans_to']) else ''}.")
    report("bias", run, results, pictures, out)


def _first(rows: list[dict[str, Any]]) -> str:
    return " ".join([*dict.fromkeys(str(row["token"]) for row in rows)][:8])


def _text(estimate: dict[str, Any] | None) -> str:
    from tokencx_worker.features.tokens.report import estimate_text

    return estimate_text(estimate)
