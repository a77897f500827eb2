import pytest
from PIL import Image

from tokencx_core.catalog import BUILT_IN, find_model, model_folder, model_names
from tokencx_core.errors import InvalidSetting, UnknownModel
from tokencx_core.models import storing


def install(home, content):
    model_folder(home, "tiny").mkdir(parents=True)
    (model_folder(home, "tiny") / "model.json").write_bytes(content)


def test_the_built_in_models_need_no_files(tmp_path):
    assert model_names(tmp_path)[:3] == ["vit_b16", "deit_b16_distilled", "vit_b16_orig"]
    assert find_model(tmp_path, "vit_b16").grid == (14, 14)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_local_model_is_listed_and_read(tmp_path, tiny, encoding):
    install(tmp_path, tiny.model_dump_json().encode(encoding))
    assert model_names(tmp_path)[-1] == "tiny"
    assert find_model(tmp_path, "tiny") == tiny


@pytest.mark.parametrize("name", ["resnet", "", "../models/tiny"])
def test_an_unknown_model_lists_the_known_ones(tmp_path, tiny, name):
    install(tmp_path, tiny.model_dump_json().encode())
    with pytest.raises(UnknownModel, match=r"vit_b16_orig, .*, tiny"):
        find_model(tmp_path, name)


@pytest.mark.parametrize("content", [b"{", b'{"name": "tiny"}', b"\xff\xff"])
def test_a_broken_description_is_named(tmp_path, content):
    install(tmp_path, content)
    with pytest.raises(InvalidSetting, match=r"model\.json of 'tiny'"):
        find_model(tmp_path, "tiny")


def test_a_changed_copy_does_not_inherit_the_remembered_digest(tiny):
    before, changed = tiny.digest, tiny.model_copy(update={"block": 1})
    assert changed.digest == type(tiny)(**changed.model_dump()).digest != before
    assert tiny == type(tiny)(**tiny.model_dump())


def test_storing_a_model_removes_what_a_killed_process_left(tmp_path, tiny):
    (abandoned := tmp_path / "models/.0123.partial").mkdir(parents=True)
    (abandoned / "model.safetensors").write_bytes(b"half")
    with storing(tmp_path, tiny):
        pass
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["tiny"]


@pytest.mark.slow
def test_the_default_model_has_its_own_filter_and_the_digest_that_stored_jobs_hold():
    processor = pytest.importorskip("transformers").ViTImageProcessor
    spec = BUILT_IN["vit_b16_orig"]
    assert Image.Resampling[spec.resample.upper()] == processor.resample
    assert spec.digest == "47a370b96d1e48d4"
