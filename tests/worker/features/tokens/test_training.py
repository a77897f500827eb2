from dataclasses import replace

import pytest
import torch

from tests.worker.features.tokens import planted
from tokencx_core.errors import InvalidOption
from tokencx_worker.features.tokens.extractor.networks import EXTRACTORS, Shape
from tokencx_worker.features.tokens.extractor.run import ExtractorRun, TrainingPlan
from tokencx_worker.features.tokens.extractor.training import train
from tokencx_worker.passes.progress import Progress


@pytest.fixture
def few(tmp_path):
    return planted.write_labelled(tmp_path / "few.safetensors", each=20)


@pytest.mark.slow
def test_the_accuracy_is_that_on_new_images(run):
    labels = [0, 1, 2] * 50
    guesses = run.logits(torch.from_numpy(planted.grids(labels, seed=9))).argmax(dim=1)
    assert (guesses == torch.tensor(labels)).float().mean() > 0.9
    assert run.record.accuracy.value > 0.9
    assert run.record.accuracy.photos == 90
    losses = [epoch.validation_loss for epoch in run.record.history]
    assert losses[run.record.kept_epoch - 1] == min(losses)


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_a_resumed_run_ends_as_a_whole_one(context, few, tmp_path, extractor):
    plan, steps = TrainingPlan(extractor=extractor, epochs=4), []

    def on_progress(event):
        if isinstance(event, Progress):
            steps.append(event)
        if len(steps) == 5 and event is steps[-1]:  # inside the third epoch, of two batches each
            raise KeyboardInterrupt

    counting = replace(context, on_progress=on_progress)
    with pytest.raises(KeyboardInterrupt):
        train(counting, few, tmp_path / "cut", plan)
    with pytest.raises(InvalidOption, match="again to finish it"):
        ExtractorRun.open(context, tmp_path / "cut")
    resumed, whole = (
        train(counting, few, tmp_path / "cut", plan),
        train(context, few, tmp_path, plan),
    )
    assert len(steps) == 5 + 4
    losses = ([epoch.train_loss for epoch in run.record.history] for run in (resumed, whole))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    assert resumed.record.history[-1].train_loss < resumed.record.history[0].train_loss


def test_a_run_is_never_written_over(context, few, tmp_path):
    first = train(context, few, tmp_path / "run", TrainingPlan(epochs=1))
    with pytest.raises(InvalidOption, match="epochs=1"):
        train(context, few, tmp_path / "run", TrainingPlan(epochs=2))
    with pytest.raises(InvalidOption, match="other tokens or concepts"):
        train(context, few, tmp_path / "run", TrainingPlan(epochs=1), ["tench", "church"])
    assert ExtractorRun.open(context, tmp_path / "run").identity == first.identity


@pytest.mark.parametrize("extractor", EXTRACTORS)
@pytest.mark.parametrize("grid", [(16, 16), (5, 7), (1, 32)])
@pytest.mark.parametrize("published", [False, True])
def test_every_extractor_takes_any_grid(extractor, grid, published):
    with torch.device("meta" if published else "cpu"):
        network = EXTRACTORS[extractor](Shape(8, grid, 3), published)
        assert network(torch.zeros(2, 8, *grid)).shape == (2, 3)


def test_the_published_size_takes_the_published_schedule():
    plan = TrainingPlan.of(size="published", epochs=None, batch=64)
    assert (plan.epochs, plan.batch) == (80, 64)
    assert [plan.rate_in(at) for at in (0, 19, 20, 79)] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-6])
