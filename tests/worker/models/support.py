"""Small checkpoints, written by timm and transformers themselves."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from tokencx.cli import main
from tokencx_core.catalog import find_model
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.models.loading import load_network

LEVELS = "--mean", 0.5, "--std", 0.5
SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 1}


def timm_folder(folder, architecture="vit_tiny_patch16_224", labels=None, **arguments):
    """As `push_to_hf_hub` would leave it."""
    if architecture.startswith("vit"):
        arguments = SMALL | {"num_classes": 3} | arguments
    network = seeded_network(architecture, **arguments)
    network.pretrained_cfg["num_classes"] = network.num_classes
    timm.models.save_for_hf(
        network,
        folder,
        model_config={"label_names": labels} if labels else None,
        model_args=arguments,
        safe_serialization=True,
    )
    return network


def bare_file(path, architecture="vit_tiny_patch16_224", **arguments):
    network = seeded_network(architecture, **SMALL | {"num_classes": 3} | arguments)
    save_file(network.state_dict(), path)
    return network


def shaken(model):
    """transformers starts norms at 1, biases at 0 and attention flat, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return model.eval()


def coloured(colour, seed):
    noise = np.random.default_rng(seed).integers(-30, 30, (40, 56, 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def add(home, source, *flags, name="own", is_stated=False):
    """A local source whose configs give no preprocessing gets the flags that `add` asks for."""
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    configs = "".join(f"{file.name}{file.read_text()}" for file in folder.rglob("*config.json"))
    is_stated |= '"mean":' in configs or "processor_config" in configs
    if Path(source).exists() and not is_stated and "--choose-by" not in flags:
        size = ("--input-size", 64) if '"model_type": "resnet"' in configs else ()
        flags = *LEVELS, *size, *flags
    assert run(home, "add", name, "--from", source, *flags) == 0
    return served(home, name)


def served(home, name="own"):
    spec = find_model(home, name)
    return spec, Backbone(load_network(home, spec), spec.mean, spec.std, plain_vit=spec.plain_vit)


def run(home, *arguments):
    return main(["models", *map(str, arguments), "--home", str(home)])


def refusal(capsys, home, *arguments):
    before = sorted(home.glob("models/*"))
    capsys.readouterr()
    assert run(home, *arguments) == 1
    assert sorted(home.glob("models/*")) == before
    return capsys.readouterr().err


def assert_same(theirs, spec, ours, inputs=None):
    """The logits agree, and they do depend on the photo by more than they differ."""
    expected = theirs(images(spec) if inputs is None else inputs)
    expected = getattr(expected, "logits", expected)
    tolerance = min(1e-3, float((expected[0] - expected[1]).abs().max()) / 50)
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=tolerance, rtol=0)


def seeded(make, *arguments, **more):
    """Any library's network, with weights at a scale that lets the photo reach the logits."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = make(*arguments, **more).requires_grad_(False)
        for name, parameter in model.named_parameters():
            if name.endswith("weight") and parameter.squeeze().ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
        if norms := [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum = 1
            colours = next(p for p in model.parameters() if p.ndim == 4).shape[1]
            model.train()(torch.randn(4, colours, 64, 64))
    return model.eval()


def images(spec, count=2):
    return torch.randn(count, 3, *spec.size, generator=torch.Generator().manual_seed(1))
