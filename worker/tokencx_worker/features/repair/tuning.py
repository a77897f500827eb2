"""Fine-tuning a model's last block and head, so that all versions of a photo get its class."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from tokencx_worker.engine.networks.split import SplitNetwork

_BATCH = 6  # photos, each in all its versions
_EPOCHS, _MIN_STEPS, _MAX_STEPS = 5, 100, 2000
_LEARNING_RATES = (0.01, 0.03, 0.1)  # relative to each tensor's own size, to suit any network
_TOLERANCE = 0.05  # in accuracy
_CONSISTENCY, _DRIFT = 0.1, 1.0  # weights in the loss
_SMOOTHING = 0.1


@dataclass(frozen=True)
class TuningSet:
    """The photos to tune on. The first version of each is its original.

    Attributes:
        tokens: Takes a photo's index, and returns [versions, tokens, channels].
        labels: bool [photos, classes].
        weights: [photos]: how often each is drawn.
        activation: The model's.
    """

    tokens: Callable[[int], Tensor]
    labels: Tensor
    weights: Tensor
    activation: str

    def accuracy(self, logits: Tensor) -> Tensor:
        """[photos, versions, classes] -> [versions]."""
        return self.labels.gather(1, logits.argmax(dim=2)).float().mean(dim=0)


def loss(logits: Tensor, before: Tensor, labels: Tensor, known: Tensor, activation: str) -> Tensor:
    """Return the cross-entropy, plus a penalty where a photo's versions get different logits.

    Args:
        logits: [photos, versions, classes].
        before: The same, from the untuned model.
        labels: bool [photos, classes].
        known: bool [classes]: those that have photos. Nothing can be learned about the others, so
            their logits are held where they were, and so is the mean logit of the known ones.
        activation: The model's.
    """
    own = logits[..., known]
    wanted = labels[:, None, known].float().expand_as(own)
    if activation == "softmax":
        wanted = (wanted / wanted.sum(dim=2, keepdim=True)).flatten(0, 1)
        errors = cross_entropy(own.flatten(0, 1), wanted, label_smoothing=_SMOOTHING)
        own = own - own.mean(dim=2, keepdim=True)
    else:
        errors = binary_cross_entropy_with_logits(own, wanted + _SMOOTHING * (0.5 - wanted))
    # A mean over the classes would hide the one whose logit follows the artefact.
    total = errors + _CONSISTENCY * own.var(dim=1, correction=0).amax(dim=1).mean()
    if not known.all():
        drift = logits - before
        total = total + _DRIFT * drift[..., ~known].square().mean()
        if activation == "softmax":
            total = total + _DRIFT * drift[..., known].mean(dim=2).square().mean()
    return total


def tune(
    original: SplitNetwork,
    block: int,
    names: Collection[str] | None,
    photos: TuningSet,
    seed: int,
    reach: Callable[[float], None],
) -> tuple[SplitNetwork, dict[str, Tensor]]:
    """Return a tuned copy of the network, and its changed parameters by name.

    A low learning rate does best on new photos. A higher one follows only while the accuracy on
    some version stays below the untuned model's accuracy on the originals.

    Args:
        original: The network, which is not changed.
        block: The parameters after this block are tuned.
        names: If given, only parameters with these names are tuned.
        photos: What to learn from.
        seed: It orders the photos.
        reach: Receives the share of the work that is done.
    """
    network, draws = original.on(deepcopy(original.network)), torch.Generator().manual_seed(seed)
    tuned = {n: own for n, own in network.tail_parameters(block).items() if not names or n in names}
    count = len(photos.labels)

    def logits(rows: Tensor) -> Tensor:
        tokens = torch.stack([photos.tokens(at) for at in rows.tolist()]).to(network.device)
        return torch.unflatten(network.tail(tokens.flatten(0, 1), block)[0], 0, tokens.shape[:2])

    @torch.no_grad()
    def all_logits() -> Tensor:
        return torch.cat([logits(rows).cpu() for rows in torch.arange(count).split(_BATCH)])

    before, known = all_logits(), photos.labels.any(dim=0).to(network.device)

    def loss_of(rows: Tensor) -> Tensor:
        old, labels = before[rows].to(network.device), photos.labels[rows].to(network.device)
        return loss(logits(rows), old, labels, known, photos.activation)

    steps = min(max(_EPOCHS * count // _BATCH, _MIN_STEPS), _MAX_STEPS)
    for turn, rate in enumerate(_LEARNING_RATES):
        order = torch.multinomial(photos.weights, steps * _BATCH, True, generator=draws)
        for done in _descend([*tuned.values()], rate, order.split(_BATCH), loss_of):
            reach(1 - (1 - done / 2) / 2**turn)
        if photos.accuracy(all_logits()).min() >= photos.accuracy(before)[0] - _TOLERANCE:
            break
    return network, {name: own.detach() for name, own in tuned.items()}


def _descend(
    parameters: list[nn.Parameter],
    rate: float,
    batches: Sequence[Tensor],
    loss_of: Callable[[Tensor], Tensor],
) -> Iterator[float]:
    """Run Adam with a warm-up and a linear decay. Yield the share that is done after each step."""
    steps = len(batches)
    groups = [
        {"params": [own], "lr": rate * float(own.detach().square().mean().sqrt())}
        for own in parameters
    ]
    for own in parameters:
        own.requires_grad_()
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    for step, rows in enumerate(batches, 1):
        with torch.enable_grad():
            torch.autograd.backward(loss_of(rows))
        nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield step / steps
    for own in parameters:
        own.requires_grad_(False)
