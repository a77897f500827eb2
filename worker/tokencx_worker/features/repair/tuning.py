"""Tuning a model's last part, so that it gives a photo's three versions the same, right answer."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from tokencx_worker.engine.networks.split import SplitNetwork

_BATCH = 6  # photos, each in all its versions
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 10, 100, 2000
_RATES = (0.01, 0.03, 0.1)  # of each tensor's own typical size, so that they suit any network
_NEAR_ENOUGH = 0.05  # of accuracy
_PAIRING, _KEEPING = 0.1, 1.0  # weights in the loss
_SMOOTHING = 0.1


@dataclass(frozen=True)
class Lessons:
    """What is learned from. The first version of each photo is its original."""

    tokens: Callable[[int], Tensor]  # a photo's place -> [versions, tokens, channels]
    labels: Tensor  # bool [photos, classes]
    before: Tensor  # the untuned model's logits: [photos, versions, classes]
    activation: str

    def accuracy(self, logits: Tensor) -> Tensor:
        """Of logits like `before`, for each version."""
        return self.labels.gather(1, logits.argmax(dim=2)).float().mean(dim=0)


def loss(logits: Tensor, before: Tensor, labels: Tensor, known: Tensor, activation: str) -> Tensor:
    """logits, before: [photos, versions, classes]; labels: bool [photos, classes].

    `known`, bool [classes], marks the classes that have photos. Nothing can be learned about the
    others, so their logits are held where they were, and so is the level of the known ones.
    """
    own = logits[..., known]
    wanted = labels[:, None, known].float().expand_as(own)
    if activation == "softmax":
        wanted = (wanted / wanted.sum(dim=2, keepdim=True)).flatten(0, 1)
        errors = cross_entropy(own.flatten(0, 1), wanted, label_smoothing=_SMOOTHING)
        own = own - own.mean(dim=2, keepdim=True)
    else:
        errors = binary_cross_entropy_with_logits(own, wanted + _SMOOTHING * (0.5 - wanted))
    # A mean over the classes would hide the one whose logit follows the thing.
    total = errors + _PAIRING * own.var(dim=1, correction=0).amax(dim=1).mean()
    if not known.all():
        drift = logits - before
        total = total + _KEEPING * drift[..., ~known].square().mean()
        if activation == "softmax":
            total = total + _KEEPING * drift[..., known].mean(dim=2).square().mean()
    return total


def tune(
    network: SplitNetwork,
    block: int,
    names: Collection[str],
    lessons: Lessons,
    seed: int,
    reach: Callable[[float], None],
) -> dict[str, nn.Parameter]:
    """In place, those of the parameters after `block` that have one of these names.

    A gentle rate does best on new photos. A harder one follows only while the edited photos go
    worse than the untuned model's originals did.
    """
    network, draws = network.on(network.network), torch.Generator().manual_seed(seed)
    tuned = {name: own for name, own in network.tail_parameters(block).items() if name in names}

    def logits(rows: Tensor) -> Tensor:
        tokens = torch.stack([lessons.tokens(at) for at in rows.tolist()]).to(network.device)
        return torch.unflatten(network.tail(tokens.flatten(0, 1), block)[0], 0, tokens.shape[:2])

    photos, enough = len(lessons.labels), lessons.accuracy(lessons.before)[0] - _NEAR_ENOUGH
    steps = min(max(_EPOCHS * photos // _BATCH, _LEAST_STEPS), _MOST_STEPS)
    for turn, rate in enumerate(_RATES):
        epochs = range(math.ceil(steps * _BATCH / photos))
        order = torch.cat([torch.randperm(photos, generator=draws) for _ in epochs])
        for done in _descend([*tuned.values()], rate, order.split(_BATCH)[:steps], logits, lessons):
            reach(1 - (1 - done / 2) / 2**turn)
        now = torch.cat([logits(rows).cpu() for rows in torch.arange(photos).split(_BATCH)])
        if lessons.accuracy(now).min() >= enough:
            break
    return tuned


def _descend(
    parameters: list[nn.Parameter],
    rate: float,
    batches: Sequence[Tensor],
    logits: Callable[[Tensor], Tensor],
    lessons: Lessons,
) -> Iterator[float]:
    """Gives the share that is done after each step."""
    steps, device = len(batches), parameters[0].device
    known = lessons.labels.any(dim=0).to(device)
    groups = [
        {"params": [own], "lr": rate * float(own.square().mean().sqrt())} for own in parameters
    ]
    for own in parameters:
        own.requires_grad_()
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    for step, rows in enumerate(batches, 1):
        before, labels = lessons.before[rows].to(device), lessons.labels[rows].to(device)
        torch.autograd.backward(loss(logits(rows), before, labels, known, lessons.activation))
        nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield step / steps
    for own in parameters:
        own.requires_grad_(False)
