import pytest
import torch

from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks import seeded_network

SIZE, TARGET = 64, 7
_SMALL_VIT = {"img_size": SIZE, "embed_dim": 48, "depth": 3, "num_heads": 3}
# Each family's own blocks, few and narrow.
FAMILIES = {
    "vit": ("vit_tiny_patch16_224", _SMALL_VIT),
    "deit": ("deit_tiny_distilled_patch16_224", _SMALL_VIT),
    "resnet": ("resnet50", {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}),
    "swin": (
        "swin_base_patch4_window7_224",
        {"img_size": SIZE, "window_size": 4, "embed_dim": 32, "depths": (2, 2, 1, 1)},
    ),
    "pvt": ("pvt_v2_b2", {"depths": (1, 1, 1, 1), "embed_dims": (16, 32, 40, 64)}),
    "maxvit": (
        "maxvit_small_tf_224",
        {"img_size": SIZE, "depths": (1, 1, 1, 1), "embed_dim": (32, 32, 64, 64), "stem_width": 16},
    ),
    "mobilevit": ("mobilevitv2_050", {}),
    "efficientvit_b1": ("efficientvit_b1", {"depths": (1, 1, 1, 1, 1)}),
    "efficientvit_b2": ("efficientvit_b2", {"depths": (1, 1, 1, 1, 1)}),
}


@pytest.fixture(scope="session")
def probe_of():
    """A new probe of a seeded picture, on a small seeded member of a family."""
    backbones = {}

    def make(family, **options):
        if family not in backbones:
            name, arguments = FAMILIES[family]
            network = seeded_network(name, num_classes=10, **arguments)
            plain = family in ("vit", "deit")
            backbones[family] = Backbone(network, (0.5,) * 3, (0.5,) * 3, plain_vit=plain)
        image = torch.rand(3, SIZE, SIZE, generator=torch.Generator().manual_seed(1)) * 2 - 1
        return Probe(backbones[family], image, **{"target": TARGET} | options)

    return make


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param
