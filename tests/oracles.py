"""Token-CX as its description reads: whole timm model, full backward pass, scipy's NNLS."""

import numpy as np
import torch
from scipy.optimize import nnls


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
