import pytest


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCX_HOME", str(tmp_path / "default-home"))
