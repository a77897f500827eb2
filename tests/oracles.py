"""Token-CX as its description reads: whole timm model, full backward pass, scipy's NNLS."""

import copy

import numpy as np
import torch
from scipy.ndimage import convolve
from scipy.optimize import nnls
from scipy.stats import zscore


def minmax(x):
    return (x - x.min()) / (x.max() - x.min() + 1e-8)


def normalised(pixels, mean=(0.5,) * 3, std=(0.5,) * 3):
    """uint8 [height, width, 3] -> [1, 3, height, width]."""
    scaled = (np.asarray(pixels) / 255 - np.array(mean)) / np.array(std)
    return torch.tensor(scaled, dtype=torch.float32).permute(2, 0, 1)[None]


def plain_evidence(network, image, target, block):
    """Logits [classes], patch weights [patches] and evidence [patches, channels]."""
    seen = []

    def keep(module, inputs, output):
        output.retain_grad()
        seen.append(output)

    layers = network.blocks[block - 1], network.blocks[-1].norm1
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        logits = network(image.clone().requires_grad_())[0]
    finally:
        for hook in hooks:
            hook.remove()
    logits[target].backward()
    tokens, spatial = (x.detach()[0, network.num_prefix_tokens :] for x in seen)
    by_token, by_spatial = (x.grad[0, network.num_prefix_tokens :] for x in seen)
    weights = minmax((spatial @ by_spatial.mean(0)).relu())
    evidence = (tokens * by_token).relu() * weights[:, None]
    return logits.detach(), weights, evidence / (evidence.max() + 1e-8)


def unit_columns(basis):
    basis = np.asarray(basis, dtype=np.float64)
    return basis / np.maximum(np.linalg.norm(basis, axis=0), 1e-300)


def scipy_activations(evidence, basis):
    """[patches, rank], for the basis with unit columns."""
    basis = unit_columns(basis)
    rows = np.asarray(evidence, dtype=np.float64)
    return np.array([nnls(basis, row, maxiter=100 * basis.shape[1])[0] for row in rows])


def plain_maps(evidence, basis):
    activations = scipy_activations(evidence, basis)
    evidence = np.asarray(evidence, dtype=np.float64)
    scores = activations.max(0)
    heatmaps = np.sqrt([minmax(column) for column in activations.T])
    residual = evidence - activations @ unit_columns(basis).T
    return {
        "scores": scores,
        "shares": activations.sum(0) / activations.sum(),
        "heatmaps": heatmaps,
        "saliency": minmax(scores @ heatmaps),
        "explained_variance": 1 - (residual**2).sum() / (evidence**2).sum(),
    }


def under_libra(network):
    """A copy of the whole timm model, with LibraGrad's three rules as hooks."""

    def layer_norm(layer, inputs, output):
        (x,) = inputs
        deviation = (x.var(-1, correction=0, keepdim=True) + layer.eps).sqrt().detach()
        return layer.weight * (x - x.mean(-1, keepdim=True)) / deviation + layer.bias

    def gelu(layer, inputs, output):
        return inputs[0] * torch.special.ndtr(inputs[0]).detach()

    network = copy.deepcopy(network)
    for module in network.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.register_forward_hook(layer_norm)
        elif type(module).__name__ == "GELU":
            module.register_forward_hook(gelu)
    for block in network.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda layer, inputs, output: output.detach())
    return network


def exclusive_activations(evidence, basis, x):
    """scipy on |e - B a|^2 + x ((sum a)^2 - |B a|^2), written as one least-squares problem."""
    basis = unit_columns(basis)
    stacked = np.vstack([(1 - x) ** 0.5 * basis, np.full(basis.shape[1], x**0.5)])
    return np.array([nnls(stacked, np.append(row / (1 - x) ** 0.5, 0))[0] for row in evidence])


def plain_parts(network, image, target, block, smooth=False):
    """`parts` or `smooth_parts`: the unscaled saliency [patches], and the evidence."""
    balanced = plain_evidence(under_libra(network), image, target, block)[2].double().numpy()
    strength = minmax(np.linalg.norm(balanced, axis=1))
    median = np.sort(strength)[len(strength) // 2]
    saliency = strength + np.sqrt(np.maximum(strength - median, 0))
    tokens = network.blocks[:block](network._pos_embed(network.patch_embed(image)))
    tokens = tokens[0, network.num_prefix_tokens :].double().numpy()
    tokens = (tokens - tokens.mean(1, keepdims=True)) / tokens.std(1, keepdims=True)
    direction = np.maximum(tokens - np.average(tokens, axis=0, weights=saliency), 0)
    if smooth:
        centred = tokens - np.average(tokens, axis=0, weights=saliency**2)
        spread = np.sqrt(np.average(centred**2, axis=0, weights=saliency**2) + 1e-4)
        cells = (centred / spread * (saliency[:, None] + 0.5)).reshape(
            *network.patch_embed.grid_size, -1
        )
        kernel = np.outer([0.25, 1, 0.25], [0.25, 1, 0.25])[..., None]
        mixed = convolve(cells, kernel, mode="constant").reshape(tokens.shape)
        direction = np.maximum(zscore(mixed, axis=1) - 0.5, 0)
    evidence = unit_columns(direction.T).T * saliency[:, None]
    return saliency, evidence / evidence.max()


def logits_of_kept(network, image, kept):
    """timm's own forward pass on the prefix tokens and the kept patches. kept: bool [patches]."""
    rows = torch.cat([kept.new_ones(network.num_prefix_tokens), kept])
    with network.norm_pre.register_forward_hook(lambda layer, inputs, tokens: tokens[:, rows]):
        return network(image)
