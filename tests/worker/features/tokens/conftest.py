import pytest

from tests.worker.features.tokens import planted
from tokencx_core.settings import Settings
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.extractor.run import TrainingPlan
from tokencx_worker.features.tokens.extractor.training import train


@pytest.fixture(scope="session")
def context(tmp_path_factory):
    return RunContext(Settings(home=tmp_path_factory.mktemp("empty"), device="cpu"))


@pytest.fixture(scope="session")
def run(context, tmp_path_factory):
    """The default extractor, trained on planted tokens."""
    folder = tmp_path_factory.mktemp("planted")
    return train(
        context, planted.write_labelled(folder / "t.safetensors"), folder / "run", TrainingPlan()
    )
