"""Which models a running server picks up."""

import os

import pytest

from tokencx_bank_store import BankStore
from tokencx_core.added_models import AddedModels, mark_as_served
from tokencx_core.errors import NotReady
from tokencx_core.models import remove_model, storing
from tokencx_core.settings import Settings
from tokencx_worker.models.served import ServedModels


def add(home, tiny, name, made_from=None, **changes):
    with storing(home, tiny.model_copy(update={"name": name, **changes})) as folder:
        os.link(home / "models/tiny/model.safetensors", folder / "model.safetensors")
    stamp = len(os.listdir(home / "models")) + len(changes) * 100  # noqa: PTH208
    os.utime(home / "models" / name / "model.json", (stamp, stamp))
    if made_from:
        mark_as_served(home, name, made_from=made_from)


def test_with_no_list_a_new_model_is_served_also_after_a_restart_and_an_old_one_is_not(home, tiny):
    added = AddedModels(Settings(home=home), ["vit_b16"])
    add(home, tiny, "new")
    assert [*added.current()] == ["new"]
    assert [*AddedModels(Settings(home=home), ["vit_b16"]).current()] == ["new"]
    assert not AddedModels(Settings(home=home, models="vit_b16"), ["vit_b16"]).current()


def test_a_list_admits_only_what_a_job_made_from_a_served_model(settings, home, tiny):
    added = AddedModels(settings, ["tiny"])
    add(home, tiny, "private")
    add(home, tiny, "private-fixed", made_from="private")
    add(home, tiny, "fixed", made_from="tiny")
    add(home, tiny, "fixed-again", made_from="fixed")
    assert [*added.current()] == ["fixed", "fixed-again"]
    for most, wanted in ((1, ["fixed-again"]), (0, [])):
        limited = settings.model_copy(update={"max_added_models": most})
        assert [*AddedModels(limited, ["tiny"]).current()] == wanted
    remove_model(home, "fixed")
    add(home, tiny, "fixed")  # another model under that name
    assert not added.current()


def test_an_added_model_is_loaded_replaced_and_unloaded(settings, home, tiny):
    models = ServedModels(settings, BankStore(home))
    add(home, tiny, "fixed", made_from="tiny")
    add(home, tiny, "broken", made_from="tiny")
    (home / "models/broken/model.json").write_text("{")
    models.follow_home()
    states = [(status.name, status.state) for status in models.status()]
    assert states == [("tiny", "loading"), ("fixed", "ready"), ("broken", "failed")]
    loaded = models.get("fixed")
    models.follow_home()
    assert models.get("fixed") is loaded
    remove_model(home, "fixed")
    add(home, tiny, "fixed", made_from="tiny", head="sigmoid")
    models.follow_home()
    assert models.get("fixed").spec.activation == "sigmoid"
    remove_model(home, "fixed")
    models.follow_home()
    with pytest.raises(NotReady, match="not served"):
        models.get("fixed")
