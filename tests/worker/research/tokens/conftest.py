import pytest

from tests.worker.research.tokens import planted
from tokencx_core.settings import Settings
from tokencx_worker.research.tokens.extractor.run import Plan
from tokencx_worker.research.tokens.extractor.training import train
from tokencx_worker.research.tokens.work import Work


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return Work(Settings(home=tmp_path_factory.mktemp("empty"), device="cpu"))


@pytest.fixture(scope="session")
def run(work, tmp_path_factory):
    """The default extractor, trained on planted tokens."""
    folder = tmp_path_factory.mktemp("planted")
    return train(work, planted.write_labelled(folder / "t.safetensors"), folder / "run", Plan())
