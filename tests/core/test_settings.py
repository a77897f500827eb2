import pytest

from tokencx_core.errors import InvalidSetting
from tokencx_core.settings import load_settings


def test_the_default_limits_are_the_documented_ones():
    settings = load_settings()
    assert settings.max_image_bytes == 64 * 1024 * 1024
    assert settings.max_pixels == 220_000_000
    assert settings.request_timeout == 120


def test_a_flag_overrides_its_variable_unless_it_is_absent(monkeypatch):
    monkeypatch.setenv("TOKENCX_PORT", "9000")
    assert load_settings(port=None).port == 9000
    assert load_settings(port=0).port == 0


def test_an_empty_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("TOKENCX_PORT", "")
    assert load_settings().port == 8000


def test_lists_are_split_and_paths_made_absolute(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENCX_MODELS", " a, b,,a ")
    monkeypatch.setenv("TOKENCX_IMAGE_ROOTS", "one,two")
    monkeypatch.setenv("TOKENCX_HOME", "home")
    settings = load_settings()
    assert settings.models == ("a", "b")
    assert settings.image_roots == (tmp_path / "one", tmp_path / "two")
    assert settings.home == tmp_path / "home"


@pytest.mark.parametrize(
    ("name", "value"), [("PORT", "http"), ("MAX_PIXELS", "0"), ("MODELS", ",")]
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(f"TOKENCX_{name}", value)
    with pytest.raises(InvalidSetting, match=f"TOKENCX_{name} is not valid"):
        load_settings()
