"""Captum and pytorch-grad-cam, on timm's own forward pass."""

import copy
import itertools

import numpy as np
import pytest
import torch
from captum import attr
from captum._utils.models.linear_model import SkLearnLasso
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

from tokencx_worker.engine.methods import attribute

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH_KINDS = pytest.mark.parametrize("family", ["vit", "deit", "resnet"])


def assert_close(ours, theirs, within=1e-3):
    ours, theirs = (np.asarray(torch.as_tensor(x).detach()).squeeze() for x in (ours, theirs))
    assert np.abs(theirs).max() > 0
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=within * np.abs(theirs).max())


def captum(kind, probe, *arguments, **options):
    method = kind(probe.backbone.network, *arguments)
    return method.attribute(probe.image[None].clone(), target=probe.target, **options)[0]


def test_saliency_and_input_x_gradient(probe_of, family):
    probe = probe_of(family)
    assert_close(attribute("saliency", probe), captum(attr.Saliency, probe).sum(0))
    expected = captum(attr.InputXGradient, probe).sum(0).abs()
    assert_close(attribute("input_x_gradient", probe), expected)


@BOTH_KINDS
def test_integrated_gradients(probe_of, family):
    probe = probe_of(family)
    expected = captum(attr.IntegratedGradients, probe, n_steps=7).sum(0).abs()
    assert_close(attribute("integrated_gradients", probe, 7), expected)


@BOTH_KINDS
@pytest.mark.parametrize("method", ["smoothgrad", "vargrad"])
def test_noise_methods_on_the_same_draws(probe_of, family, method, monkeypatch):
    probe = probe_of(family)
    draws = probe.generator()
    noise = torch.stack([torch.randn(probe.image.shape, generator=draws) for _ in range(5)])
    monkeypatch.setattr(torch, "normal", lambda *arguments: noise)

    def tunnel(network):
        return attr.NoiseTunnel(attr.Saliency(network))

    expected = captum(tunnel, probe, nt_type=method, nt_samples=5, abs=method == "smoothgrad")
    assert_close(attribute(method, probe, 5), expected.sum(0))


@BOTH_KINDS
def test_gradient_shap_on_the_same_draws(probe_of, family, monkeypatch):
    probe = probe_of(family)
    places = torch.rand(5, generator=probe.generator()).numpy()
    monkeypatch.setattr(np.random, "uniform", lambda *arguments: places)
    blank = torch.zeros_like(probe.image)[None]
    expected = captum(attr.GradientShap, probe, baselines=blank, n_samples=5)
    assert_close(attribute("gradient_shap", probe, 5), expected.sum(0).abs())


@BOTH_KINDS
def test_occlusion_with_windows_of_15_at_a_stride_of_8(probe_of, family):
    probe = probe_of(family)
    windows = {"sliding_window_shapes": (3, 15, 15), "strides": (3, 8, 8)}
    expected = captum(attr.Occlusion, probe, perturbations_per_eval=16, **windows)
    assert_close(attribute("occlusion", probe, 64), expected[0].abs())


@pytest.mark.parametrize("samples", [10, 40])  # fewer than the 16 cells, and more
def test_lime_on_the_same_draws(probe_of, samples):
    probe = probe_of("vit")
    kept = iter(torch.rand(samples, 1, 16, generator=probe.generator()) < 0.5)
    cells = torch.arange(16).view(4, 4).repeat_interleave(16, 0).repeat_interleave(16, 1)

    def lime(network):
        lasso = SkLearnLasso(alpha=0.01, tol=1e-9, max_iter=100_000)
        return attr.Lime(network, lasso, perturb_func=lambda *_, **__: next(kept).long())

    expected = captum(lime, probe, feature_mask=cells[None, None], n_samples=samples)
    assert_close(attribute("lime", probe, samples), expected[0, ::16, ::16].abs(), 0.01)


class Cut(torch.nn.Module):
    """Gives the last feature map a module of its own, which is what the library hooks."""

    def __init__(self, network):
        super().__init__()
        self.network, self.features = network, torch.nn.Identity()

    def forward(self, images):
        return self.network.forward_head(self.features(self.network.forward_features(images)))


@pytest.mark.parametrize(
    ("method", "kind"), [("grad_cam", GradCAM), ("grad_cam_pp", GradCAMPlusPlus)]
)
def test_the_cams(probe_of, family, method, kind):
    lit = (probe_of(family, target=target) for target in itertools.count())
    probe = next(each for each in lit if attribute(method, each).std() > 0)
    model = Cut(copy.deepcopy(probe.backbone.network).requires_grad_())
    layer, reshape = model.features, None
    if family == "swin":
        reshape = lambda x: x.permute(0, 3, 1, 2)  # noqa: E731
    elif probe.backbone.vit:
        layer = model.network.blocks[-1].norm1
        reshape = lambda x: x[:, -16:].mT.unflatten(2, (4, 4))  # noqa: E731
    with kind(model, [layer], reshape) as cam:
        expected = cam(probe.image[None], [ClassifierOutputTarget(probe.target)])
    ours = torch.nn.functional.interpolate(
        attribute(method, probe)[None, None], 64, mode="bilinear"
    )
    # The library's Grad-CAM++ has 1e-6 where ours has 1e-7.
    within = 1e-3 if method == "grad_cam" else 0.1
    assert_close((ours - ours.min()) / (ours.max() - ours.min()), expected, within)
