"""Cross-entropy with Adam. Each epoch is seeded anew, so a resumed run ends as a whole one does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tokencx_core.errors import InvalidOption, option
from tokencx_worker.features.statistics import average
from tokencx_worker.features.tokens.context import RunContext, seed_from
from tokencx_worker.features.tokens.extractor.run import (
    CHECKPOINT,
    TOKENS,
    WEIGHTS,
    Epoch,
    ExtractorRun,
    TrainingPlan,
    TrainingRecord,
    read_state,
)
from tokencx_worker.features.tokens.inputs.file import (
    LEAST_IMAGES,
    PARTS,
    TEST,
    TRAIN,
    VALIDATION,
    TokenFile,
    digest_of,
    read_tokens,
    split_of,
)
from tokencx_worker.passes.cache import Tensors
from tokencx_worker.passes.progress import Steps
from tokencx_worker.passes.resuming import alone_in, write_tensors

WEIGHT_DECAY = 1e-4


def train(
    context: RunContext, tokens: Path, out: Path, plan: TrainingPlan, concepts: Sequence[str] = ()
) -> ExtractorRun:
    """Run again, it goes on after the last whole epoch."""
    if (out / TOKENS).resolve() == tokens.resolve():
        raise InvalidOption(
            f"The run would write over {tokens}; give {option('out')} a folder of its own."
        )
    file = _prepared(read_tokens(tokens), concepts, plan.seed)
    record = TrainingRecord(plan=plan, tokens=file.digest())
    with alone_in(out):
        state: Tensors = {}
        if earlier := next((p for p in (out / WEIGHTS, out / CHECKPOINT) if p.exists()), None):
            state, known = read_state(earlier)
            if (known.plan, known.tokens) != (plan, record.tokens):
                what = "other tokens or concepts" if known.plan == plan else str(known.plan)
                raise InvalidOption(f"{out} holds a run with {what}; give another {option('out')}.")
            record = known
        elif (out / TOKENS).exists() and read_tokens(out / TOKENS).digest() != record.tokens:
            raise InvalidOption(
                f"{out} holds another {TOKENS}; give {option('out')} a folder of its own."
            )
        file.write(out / TOKENS)
        if not (out / WEIGHTS).exists():
            _fit(ExtractorRun.fresh(context, out, file, record), state)
        (out / CHECKPOINT).unlink(missing_ok=True)
    return ExtractorRun.open(context, out)


def describe(run: ExtractorRun) -> dict[str, Any]:
    file = run.file
    return {
        "history": [epoch.model_dump() for epoch in run.record.history],
        "kept_epoch": run.record.kept_epoch,
        "parameters": sum(parameter.numel() for parameter in run.network.parameters()),
        "quantisation": file.quantisation,
        "concepts": [
            {"concept": file.title(concept), "accuracy": accuracy}
            | {name: len(file.images(part, concept=concept)) for part, name in enumerate(PARTS)}
            for concept, accuracy in enumerate(run.record.accuracy_by_concept)
        ],
    }


def _prepared(file: TokenFile, concepts: Sequence[str], seed: int) -> TokenFile:
    if concepts:
        file = file.only(sorted({file.concept(name) for name in concepts}))
    if len(file.concepts) < 2:
        raise InvalidOption(
            f"Training needs images of two or more concepts, in 'labels', and has "
            f"{len(file.concepts)}."
        )
    if file.split is None:
        file = replace(file, split=split_of(file.labels, list(map(digest_of, file.tokens)), seed))
    for concept in range(len(file.concepts)):
        if not len(file.images(TRAIN, concept=concept)):
            raise InvalidOption(
                f"{file.title(concept)!r} has no image to train on; a concept needs "
                f"{LEAST_IMAGES} different ones, or a 0 in 'split'."
            )
    for part in (VALIDATION, TEST):
        if not len(file.images(part)):
            raise InvalidOption(f"'split' has no {PARTS[part]} image ({part}); add some.")
    return file


def _fit(run: ExtractorRun, state: Tensors) -> None:
    record, network, plan = run.record, run.network.requires_grad_(True), run.record.plan
    adam = torch.optim.Adam(network.parameters(), plan.rate, weight_decay=WEIGHT_DECAY)
    kept = _under(state, "kept")
    if state:
        network.load_state_dict(_under(state, "network"))
        moments = {at: _under(state, f"adam.{at}") for at, _ in enumerate(network.parameters())}
        adam.load_state_dict(adam.state_dict() | {"state": moments})
        run.context.say(f"Resuming after epoch {len(record.history)} of {plan.epochs}.")
    count = len(run.file.images(TRAIN))
    batches = min(math.ceil(count / plan.batch), count // 2)  # BatchNorm needs two images
    steps = Steps(run.context.on_progress, (plan.epochs - len(record.history)) * batches, "batches")
    for epoch in range(len(record.history), plan.epochs):
        adam.param_groups[0]["lr"] = plan.rate_in(epoch)
        with torch.random.fork_rng(
            [run.context.device] if run.context.device.type == "cuda" else []
        ):
            torch.manual_seed(seed_from(plan.seed, epoch))
            loss = _epoch(run, adam, batches, steps.advance)
        logits, labels = _answers(run, VALIDATION)
        checked = float(cross_entropy(logits, labels))
        if not math.isfinite(loss + checked):
            raise InvalidOption(
                f"Training diverged; lower {option('rate')}, and give another {option('out')}."
            )
        if all(checked < earlier.validation_loss for earlier in record.history):
            kept = {name: value.clone() for name, value in network.state_dict().items()}
            record.kept_epoch = epoch + 1
        right = float((logits.argmax(dim=1) == labels).float().mean())
        record.history.append(
            Epoch(train_loss=loss, validation_loss=checked, validation_accuracy=right)
        )
        groups = {"network": network.state_dict(), "kept": kept}
        groups |= {f"adam.{at}": each for at, each in adam.state_dict()["state"].items()}
        flat = {f"{g}.{name}": t for g, group in groups.items() for name, t in group.items()}
        write_tensors(run.folder / CHECKPOINT, flat, {"record": record.model_dump_json()})

    network.load_state_dict(kept)
    logits, labels = _answers(run, TEST)
    hits = (logits.argmax(dim=1) == labels).float()
    record.accuracy = average({str(at): hit for at, hit in enumerate(hits.tolist())}, median=False)
    by_concept = (hits[labels == concept] for concept in range(len(run.file.concepts)))
    record.accuracy_by_concept = [float(own.mean()) if len(own) else None for own in by_concept]
    write_tensors(run.folder / WEIGHTS, kept, {"record": record.model_dump_json()})


def _epoch(
    run: ExtractorRun, adam: torch.optim.Optimizer, batches: int, advance: Callable[[], None]
) -> float:
    images, total = run.file.images(TRAIN), 0.0
    run.network.train()
    for part in images[torch.randperm(len(images))].tensor_split(batches):
        logits = run.network(run.embed(run.file.tokens[part]))
        loss = cross_entropy(logits, run.file.labels[part].to(logits.device))
        adam.zero_grad()
        loss.backward()
        adam.step()
        total += loss.item() * len(part)
        advance()
    run.network.eval()
    return total / len(images)


def _answers(run: ExtractorRun, part: int) -> tuple[Tensor, Tensor]:
    images = run.file.images(part)
    return run.logits(run.file.tokens[images]), run.file.labels[images]


def _under(state: Tensors, group: str) -> Tensors:
    start = f"{group}."
    return {name.removeprefix(start): t for name, t in state.items() if name.startswith(start)}
