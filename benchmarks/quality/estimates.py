"""Whether anything that an answer gets for nothing can stand in for the concepts' contributions.

DATA holds `imagenet/<synset>/`. WORK keeps each photo's figures, so a second run goes on.
"""

import argparse
import random
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.real import SPEC, pixels_of
from tokencx_bank_store import Bank, BankStore
from tokencx_core.settings import load_settings
from tokencx_worker.engine.concepts.contributions import contributions, patches_of_concepts
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.engine.networks.rules import LIBRA
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.resuming import TensorCache, Tensors

EXACT = "exact"
NOT_FREE = "the class token again, from block 1"  # 64 more rows in every block


def class_token_again(
    vit: SplitViT, entering: list[Tensor], first: int, left_out: Tensor
) -> Tensor:
    """Logits when only the class token runs again, on the kept patches' own keys and values."""
    rows = entering[first][0, :1].expand(len(left_out), -1)
    mask = torch.cat([~left_out, torch.eye(len(rows), dtype=torch.bool)], dim=1)
    for layer, tokens in zip(vit.network.blocks[first:], entering[first:], strict=True):
        qkv = layer.attn.qkv(layer.norm1(torch.cat([tokens[0, 1:], rows])))
        query, key, value = qkv.view(len(qkv), 3, layer.attn.num_heads, -1).permute(1, 2, 0, 3)
        heard = scaled_dot_product_attention(query[:, -len(rows) :], key, value, mask)
        rows = rows + layer.attn.proj(heard.transpose(0, 1).flatten(1))
        rows = rows + layer.mlp(layer.norm2(rows))
    return vit.network.head(vit.network.norm(rows))


def figures(vit: SplitViT, fast: SplitViT, bank: Bank, pixels: Tensor) -> Tensors:
    """For the predicted class, each [concepts that hold patches]."""
    found = Engine(fast).explain(pixels, torch.tensor([[-1]]), bank, bank.block)
    target, maps = int(found.targets), found.maps
    patches = patches_of_concepts(maps.scores[0], maps.heatmaps[0].unflatten(1, vit.grid))
    entering = [vit.embed(vit.normalise(pixels))]
    for layer in vit.network.blocks[:-1]:
        entering.append(vit.block(layer, entering[-1]))
    tokens = entering[bank.block].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(vit.tail(tokens, bank.block, LIBRA)[0][0, target], tokens)
    saliency = patches.float() @ maps.saliency[0]
    games = {
        EXACT: lambda out: logits_without(fast, pixels[0], out, 4),
        "the class token again, in the tail": lambda out: class_token_again(
            vit, entering, bank.block, out
        ),
        NOT_FREE: lambda out: class_token_again(vit, entering, 0, out),
    }
    own = {
        name: contributions(game, patches, exact_players=bank.rank).values[:, target].float()
        for name, game in games.items()
    } | {
        "score": maps.scores[0],
        "share": maps.shares[0],
        "patches": patches.float().sum(dim=1),
        "tokens times gradient": patches.float() @ (tokens.detach() * gradient)[0, 1:].sum(dim=1),
        "share of the saliency, times the logit": saliency
        / saliency.sum()
        * found.logits[0, target],
    }
    return {name: values[patches.any(dim=1)].clone() for name, values in own.items()}


def fitted(photos: list[Tensors], names: list[str]) -> Tensor:
    """Each photo's values by the least-squares mix that all the other photos give."""
    rows = [torch.stack([*(p[name] for name in names), p[EXACT] * 0 + 1], dim=1) for p in photos]
    guesses = []
    for at, own in enumerate(rows):
        others = torch.cat(rows[:at] + rows[at + 1 :]).double()
        wanted = torch.cat([p[EXACT] for p in photos[:at] + photos[at + 1 :]]).double()
        guesses.append(own.double() @ torch.linalg.lstsq(others, wanted[:, None]).solution[:, 0])
    return torch.cat(guesses).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--photos", type=int, default=40)
    options = parser.parse_args()
    settings = load_settings(precision="fast")
    model, bank = load_model(settings, SPEC, may_be_fast=True), BankStore(settings.home).open(SPEC)
    paths = random.Random(0).sample(sorted(options.data.glob("imagenet/*/*")), 1000)
    photos = [
        TensorCache(options.work).get(
            f"{bank.name}-{path.stem}",
            lambda path=path: figures(model.network, model.fast_network, bank, pixels_of([path])),
        )
        for path in paths[: options.photos]
    ]
    pooled = {name: torch.cat([photo[name] for photo in photos]) for name in photos[0]}
    exact = pooled.pop(EXACT)
    free = [name for name in pooled if name != NOT_FREE]
    pooled["a mix of the free ones"] = fitted(photos, free)
    pooled["a mix of all"] = fitted(photos, [*free, NOT_FREE])
    print(f"{len(exact)} concepts of {len(photos)} photos, bank {bank.name}; Pearson's r:")
    for name, values in pooled.items():
        print(f"  {name}: {correlation(values, exact):.2f}")


if __name__ == "__main__":
    main()
