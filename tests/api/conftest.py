import shutil

import pytest

from tests.api.support import make_bank, serving
from tokencx_core.settings import Settings


@pytest.fixture(scope="package")
def client(home_template, tmp_path_factory, tiny):
    """A server of `tiny` with the bank `first`, for tests that change nothing."""
    home = shutil.copytree(home_template, tmp_path_factory.mktemp("api") / "home")
    make_bank(home, tiny, "first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Settings.model_config, "env_prefix", "NO_AMBIENT_SETTINGS_")
        settings = Settings(home=home, models=("tiny",), device="cpu")
    with serving(settings) as client:
        yield client
