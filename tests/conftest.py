import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings

from tokencx_core.catalog import ModelSpec, model_folder
from tokencx_core.errors import DownloadFailed
from tokencx_core.settings import Settings

# The test models are tiny, and threads that spin while they wait crawl on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this when it is imported, which torch may do at any time.
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis_settings.load_profile("seeded")

TINY = ModelSpec(
    name="tiny",
    architecture="vit_tiny_patch16_224",
    architecture_args={"img_size": 80, "embed_dim": 48, "depth": 4, "num_heads": 3},
    input_size=80,
    patch_size=16,
    channels=48,
    block=2,
)


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TOKENCX_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def data():
    """The real photos, which are not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real photos in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def downloading():
    """Around what fetches a model. With no network the test is skipped, and in CI it fails."""

    @contextmanager
    def around():
        try:
            yield
        except DownloadFailed as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(error.detail)

    return around


@pytest.fixture(scope="session")
def tiny():
    """A ViT with a 5 x 5 grid and the ImageNet classes, which `home` installs."""
    return TINY


@pytest.fixture(scope="session")
def home_template(tmp_path_factory):
    from safetensors.torch import save_file

    from tokencx_worker.engine.networks import seeded_network

    home = tmp_path_factory.mktemp("template")
    folder = model_folder(home, TINY.name)
    folder.mkdir(parents=True)
    (folder / "model.json").write_text(TINY.model_dump_json())
    network = seeded_network(TINY.architecture, **TINY.architecture_args)
    save_file(network.state_dict(), folder / "model.safetensors")
    return home


@pytest.fixture
def home(home_template, tmp_path):
    """A `TOKENCX_HOME` that holds the model `tiny`, with seeded weights and no bank."""
    return shutil.copytree(home_template, tmp_path / "home")


@pytest.fixture
def settings(home):
    return Settings(home=home, models=("tiny",), device="cpu")
