"""What people would run without tokencx, each as its own documentation uses it."""

import copy
import tempfile
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from torch import Tensor, nn

from benchmarks.timing import Call
from tokencx_worker.engine.maps import minmax
from tokencx_worker.engine.networks.vit import SplitViT

MULTIPLICATIVE_UPDATES = 200


def _own_network(vit: SplitViT) -> nn.Module:
    """As `timm.create_model` gives it, since peers leave hooks and gradients behind."""
    return copy.deepcopy(vit.network).requires_grad_(True)


def _as_feature_map(vit: SplitViT, tokens: Tensor) -> Tensor:
    return tokens[:, vit.prefix :].unflatten(1, vit.grid).permute(0, 3, 1, 2)


def grad_cam(vit: SplitViT, images: Tensor) -> Call:
    from pytorch_grad_cam import GradCAM

    network = _own_network(vit)
    layers = [network.blocks[-1].norm1]
    cam = GradCAM(network, layers, reshape_transform=lambda x: _as_feature_map(vit, x))
    return lambda: cam(input_tensor=images, targets=None)


def deep_feature_factorization(vit: SplitViT, images: Tensor, rank: int) -> Call:
    from pytorch_grad_cam import DeepFeatureFactorization

    network = _own_network(vit)
    dff = DeepFeatureFactorization(
        network, network.norm, lambda x: _as_feature_map(vit, x), network.head
    )
    return lambda: dff(images, rank)


def plain_token_cx(vit: SplitViT, images: Tensor, basis: Tensor, block: int) -> Call:
    """A full backward pass, and multiplicative updates for the activations."""
    network = _own_network(vit)
    seen: list[Tensor] = []

    def keep(module: nn.Module, inputs: object, output: Tensor) -> None:
        output.retain_grad()
        seen.append(output)

    network.blocks[block - 1].register_forward_hook(keep)
    network.blocks[-1].norm1.register_forward_hook(keep)

    def run() -> Tensor:
        network.zero_grad()
        network(images).amax(dim=1).sum().backward()
        tokens, spatial = (x.detach()[:, vit.prefix :] for x in seen)
        by_token, by_spatial = (x.grad[:, vit.prefix :] for x in seen)
        seen.clear()
        weights = minmax((spatial * by_spatial.mean(1, keepdim=True)).sum(-1).relu())
        evidence = (tokens * by_token).relu() * weights[..., None]
        evidence = evidence / (evidence.amax(dim=(1, 2), keepdim=True) + 1e-8)
        projected, gram = evidence @ basis, basis.T @ basis
        codes = torch.ones_like(projected)
        for _ in range(MULTIPLICATIVE_UPDATES):
            codes = codes * projected / (codes @ gram + 1e-8)
        return minmax((codes.amax(1)[..., None] * minmax(codes.mT).sqrt()).sum(1))

    return run


def scipy_reduced(evidence: Tensor, basis: Tensor) -> Call:
    """scipy's `nnls` on rank x rank problems: |e - B a| and |L^-1 B^T e - L^T a| share a minimum.

    As for tokencx, what depends on the basis alone is computed beforehand.
    """
    columns = basis.double().numpy()
    lower = np.linalg.cholesky(columns.T @ columns)
    reducer = torch.from_numpy(solve_triangular(lower, columns.T, lower=True).T).float()
    upper, rows = np.ascontiguousarray(lower.T), evidence.flatten(0, 1)
    return lambda: np.array([nnls(upper, row)[0] for row in (rows @ reducer).double().numpy()])


def overcomplete_encode(evidence: Tensor, basis: Tensor) -> Call:
    from overcomplete.optimization import NMF

    model = NMF(basis.shape[1])
    model.D, model.fitted = basis.T.contiguous(), True
    return lambda: model.encode(evidence.flatten(0, 1)).numpy()


def bfloat16_forward(vit: SplitViT, images: Tensor) -> Call:
    network = torch.inference_mode()(copy.deepcopy(vit.network).bfloat16())
    return partial(network, images.bfloat16())


def onnx_forwards(vit: SplitViT, images: Tensor) -> dict[str, Call]:
    """ONNX Runtime's forward pass, in float32 and with its own dynamic int8."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning in the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        files = {name: f"{folder}/{name}.onnx" for name in ("float32", "int8")}
        torch.onnx.export(vit.network, (images,), files["float32"], input_names=["x"], dynamo=False)
        quantize_dynamic(files["float32"], files["int8"], ["MatMul"], per_channel=True)
        sessions = {name: onnxruntime.InferenceSession(at, options) for name, at in files.items()}
    return {
        f"ONNX Runtime forward, {name}": partial(session.run, None, {"x": images.numpy()})
        for name, session in sessions.items()
    }
