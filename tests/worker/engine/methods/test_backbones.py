import pytest
import timm
import torch

from tokencx_core.catalog import BUILT_IN


@pytest.mark.parametrize("name", [name for name, spec in BUILT_IN.items() if not spec.plain_vit])
def test_the_catalog_describes_each_checkpoint_as_timm_does(name):
    spec = BUILT_IN[name]
    config = timm.get_pretrained_cfg(spec.repository.removeprefix("timm/"))
    assert (spec.repository, spec.mean, spec.std) == (config.hf_hub_id, config.mean, config.std)
    assert (spec.input_size, spec.grid) == (config.input_size[-1], config.pool_size)
    with torch.device("meta"):
        assert timm.create_model(spec.architecture).num_features == spec.channels
