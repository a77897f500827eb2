import pytest
import timm
import torch

from tokencx_core.catalog import BUILT_IN
from tokencx_worker.models.feature_maps import split_of


@pytest.mark.parametrize("name", [name for name, spec in BUILT_IN.items() if not spec.plain_vit])
def test_the_catalog_describes_each_checkpoint_as_timm_does(name):
    spec = BUILT_IN[name]
    config = timm.get_pretrained_cfg(spec.repository.removeprefix("timm/"))
    assert (spec.repository, spec.mean, spec.std) == (config.hf_hub_id, config.mean, config.std)
    assert spec.input_size == config.input_size[-1]
    with torch.device("meta"):
        network = timm.create_model(spec.architecture).eval().requires_grad_(False)
    (stage,) = (own for own in network.feature_info if own["reduction"] == spec.patch_size)
    assert f"{spec.stage.layer}.".startswith(f"{stage['module']}.")
    assert spec.channels == stage["num_chs"]
    assert split_of(spec, network).anatomy.default_block() == spec.block
