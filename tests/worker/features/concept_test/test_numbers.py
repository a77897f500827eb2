"""Against Captum, scikit-learn and finite differences, and the verdict's false alarms."""

import numpy as np
import pytest
import torch
from captum.concept import TCAV, Classifier, Concept
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cosine_similarity, normalize

from tests.worker.features.concept_test import planted
from tokencx_core.catalog import ModelSpec
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.explainer.layers import LOGITS, Layers
from tokencx_worker.features.concept_test.activations import LayerReadings
from tokencx_worker.features.concept_test.statistics import cavs, gcav
from tokencx_worker.features.concept_test.statistics.reliance import weigh
from tokencx_worker.features.concept_test.statistics.study import random_sets


def layers_of(spec):
    network = seeded_network(spec.architecture, **spec.architecture_args)
    return network, Layers(Backbone(network, spec.mean, spec.std, plain_vit=spec.plain_vit), spec)


class Pooled(nn.Module):
    """Changes nothing, and offers Captum a layer whose output is the map's mean."""

    def __init__(self, block):
        super().__init__()
        self.block, self.mean = block, nn.Identity()

    def forward(self, inputs):
        maps = self.block(inputs)
        if maps.ndim == 4:
            mean = maps.mean(dim=(2, 3)).detach()
            return maps + (self.mean(mean.clone().requires_grad_()) - mean)[..., None, None]
        mean = maps[:, 1:].mean(dim=1).detach()
        patches = maps[:, 1:] + (self.mean(mean.clone().requires_grad_()) - mean)[:, None]
        return torch.cat([maps[:, :1], patches], dim=1)


class Logistic(Classifier):
    """Captum's own classifier is an unseeded SGD on a random split, so no two runs agree."""

    def __init__(self):
        pass

    def train_and_eval(self, dataloader, **_):
        rows, labels = (torch.cat(part).detach().numpy() for part in zip(*dataloader, strict=True))
        self.fit = LogisticRegression(C=10 / len(rows), class_weight="balanced", tol=1e-8)
        self.fit.fit(rows.astype(float), labels)
        return {}

    def weights(self):
        return torch.tensor(np.r_[-self.fit.coef_, self.fit.coef_]).float()

    def classes(self):
        return self.fit.classes_.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_directions_and_scores_agree_with_captum(kind, tmp_path):
    network, layers = layers_of(planted.SPECS[kind])
    rng, names = np.random.default_rng(1), layers.choose()
    sets = [planted.scenes(rng, n, used)[0] for n, used in ((20, 1), (30, 0), (40, 0.5))]
    concept, random = (layers.activations(torch.from_numpy(s), names) for s in sets[:2])
    gradients = layers.gradients(torch.from_numpy(sets[2]), names, 1)
    ours = cavs.fit_cavs([([concept[n] for n in names], [random[n] for n in names])])
    scores = cavs.tcav_scores([gradients[n] for n in names], ours)[:, 0]

    for name in names:
        network.set_submodule(name, Pooled(network.get_submodule(name)))
    *sides, images = (planted.normalised(pixels) for pixels in sets)
    both = [
        Concept(at, str(at), torch.utils.data.DataLoader(side, batch_size=64))
        for at, side in enumerate(sides)
    ]
    taps = [f"{name}.mean" for name in names]
    captum = TCAV(network, taps, classifier=Logistic(), save_path=str(tmp_path))
    theirs = captum.interpret(images.requires_grad_(), [both], target=1)["0-1"]
    for tap, direction, score in zip(taps, ours, scores, strict=True):
        weights = captum.cavs["0-1"][tap].stats["weights"][0]
        assert cosine_similarity(direction[0], weights, dim=0) > 0.999
        assert float(theirs[tap]["sign_count"][0]) == pytest.approx(float(score), abs=1.5 / 40)
    assert ((scores > 0) & (scores < 1)).any()


def network_spec(architecture, family="other", size=(64, 64), patch=16, **arguments):
    return ModelSpec(
        name="any",
        architecture=architecture,
        architecture_args=arguments,
        family=family,
        input_size=size[0],
        input_width=size[1],
        patch_size=patch,
        channels=1,
        block=0,
    )


SMALL = {"embed_dim": 24, "depth": 4, "num_heads": 2}


@pytest.mark.parametrize(
    ("spec", "grid"),
    [
        (
            network_spec(
                "vit_tiny_patch16_224", "vit", (32, 48), img_size=(32, 48), reg_tokens=2, **SMALL
            ),
            (2, 3),
        ),
        (
            network_spec(
                "vit_tiny_patch16_224",
                "vit",
                img_size=64,
                class_token=False,
                global_pool="avg",
                **SMALL,
            ),
            (4, 4),
        ),
        (network_spec("test_convnext"), (2, 2)),
        (network_spec("test_efficientnet"), (2, 2)),
        (network_spec("mobilenetv3_small_050"), (2, 2)),
        (network_spec("swin_tiny_patch4_window7_224", img_size=64, embed_dim=12), (2, 2)),
    ],
    ids=["registers", "mean-pooled", "convnext", "efficientnet", "mobilenet", "swin"],
)
def test_a_gradient_is_the_slope_of_the_logit_when_every_cell_moves(spec, grid):
    network, layers = layers_of(spec)
    names = layers.choose()
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1, *spec.size, 3), "u1"))
    maps, gradients = layers.maps(pixels, names), layers.gradients(pixels, names, 3)
    assert len(names) >= 3 and maps[names[-1]].shape[1:3] == grid
    assert not any(module._forward_hooks for module in network.modules())

    name, images = names[1], planted.normalised(pixels.numpy()).double()
    along, logits = gradients[name][0].double() / gradients[name].norm(), []
    assert torch.allclose(network(images.float()), gradients[LOGITS], rtol=1e-3, atol=1e-3)
    for step in (1e-6, -1e-6):

        def move(module, inputs, output, step=step):
            output = output.clone()
            cells = output[:, network.num_prefix_tokens :] if spec.plain_vit else output
            is_last = spec.plain_vit or "swin" in spec.architecture
            cells += step * (along if is_last else along[:, None, None])
            return output

        with network.get_submodule(name).register_forward_hook(move):
            logits.append(float(network.double()(images)[0, 3]))
    assert (logits[0] - logits[1]) / 2e-6 == pytest.approx(float(gradients[name].norm()), rel=0.02)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize("channels", [3, 200])
def test_a_cav_is_scikit_learns_at_any_scale(scale, channels):
    rows = scale * (5 + np.random.default_rng(0).standard_t(3, (50, channels)))
    rows[:15, 0] += 2 * scale
    fit = LogisticRegression(C=10 / 50, class_weight="balanced", solver="newton-cg", tol=1e-10)
    expected = torch.tensor(fit.fit(rows - rows.mean(0), np.arange(50) < 15).coef_).float()
    (found,) = cavs.fit_cavs([([torch.tensor(rows[:15])], [torch.tensor(rows[15:])])])
    assert cosine_similarity(found, expected) > 0.9999


@pytest.mark.slow
def test_the_variance_loss_evens_out_scores_that_differ_by_layer():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        axes = torch.eye(16)
        found = [normalize(axes[0] + 0.05 * torch.randn(10, 16), dim=1) for _ in range(3)]
        pairs = [normalize(torch.randn(45, 16), dim=1) for _ in range(3)]
        gradients = [torch.randn(200, 16) + axes[0] * k + 3 * axes[1] for k in (-0.7, 0, 0.7)]
        coders = gcav.Autoencoders([torch.cat(both) for both in zip(found, pairs, strict=True)])
        aligned = gcav.align(coders.encode(found), coders.encode(pairs))
        fused = [coders.decode(gcav.fuse(aligned, coders, gradients, weight)) for weight in (0, 10)]
    before, without, after = (
        cavs.tcav_scores(gradients, directions).mean(dim=1).std() for directions in (found, *fused)
    )
    assert after < before / 2 < without
    assert all(layer[:, 0].mean() > 0.7 for layer in fused[1])


def test_the_auc_is_scikit_learns_with_ties():
    values = torch.from_numpy(np.random.default_rng(0).integers(0, 6, 40)).float()
    expected = roc_auc_score(np.arange(40) < 15, values)
    assert float(cavs.auc(values[:15], values[15:])) == pytest.approx(expected)


@pytest.mark.parametrize("count", [10, 45, 300])
def test_the_random_sets_differ_and_are_disjoint_where_there_is_room(count):
    sets = random_sets(LayerReadings([], torch.arange(count)), seed=0)
    members = [frozenset(one.logit.tolist()) for one in sets]
    assert len(set(members)) == 10
    assert count < 200 or len(frozenset().union(*members)) == count


def linear_model(seed):
    """Photos of a model whose logit is its first channel, and that class's gradients."""
    generator = torch.Generator().manual_seed(seed)

    def photos(count, shift=0.0, channel=0):
        rows = torch.randn(count, 30, generator=generator)
        rows[:, channel] += shift
        return LayerReadings([rows], rows[:, 0])

    return photos, LayerReadings([torch.eye(30)[:1].expand(20, -1)], photos(20, 4).logit)


@pytest.mark.slow
def test_false_alarms_are_rare_and_a_used_concept_is_found():
    alarms = found = 0
    for seed in range(20):
        photos, images = linear_model(seed)
        concepts = [photos(20, 3), photos(20), photos(20, 5, channel=1)]
        used, *others = weigh(images, concepts, photos(40), seed)
        found += used.decisive is not None
        alarms += any(other.decisive for other in others)
    assert found == 20 and alarms <= 2


def test_a_concept_that_counts_only_in_the_class_photos_is_found_by_its_slope():
    photos, images = linear_model(0)
    concept, random = photos(30, -3), photos(60)
    (weighed,) = weigh(images, [LayerReadings(concept.rows, photos(30).logit)], random, 0)
    assert weighed.decisive is weighed.slope
    assert weighed.slope.share == pytest.approx(-3 / 4, abs=0.25)


def test_a_sure_but_tiny_effect_is_not_reliance():
    photos, images = linear_model(0)
    far = LayerReadings(images.rows, images.logit + 100)
    (weighed,) = weigh(far, [photos(30, 3)], photos(60), 0)
    assert weighed.lift.p < 0.001 and weighed.decisive is None
