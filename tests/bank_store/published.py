"""Banks in the layout of Token-CX's authors, written with safetensors and pyarrow alone."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file

from tokencx_core.catalog import BUILT_IN

VIT, DEIT, ORIG = (BUILT_IN[name] for name in ("vit_b16", "deit_b16_distilled", "vit_b16_orig"))


def basis_of(class_id, rank=8):
    return np.random.default_rng(class_id).random((768, rank), dtype=np.float32)


def write_published(folder, classes=(217, 0, 574), rank=8, model_id="vit", config=None, bases=None):
    folder.mkdir(parents=True)
    bases = np.stack([basis_of(i, rank) for i in classes]) if bases is None else bases
    save_file({"bases": bases, "class_indices": np.array(classes)}, folder / "bases.safetensors")
    owner = {"model_id": model_id} if model_id else {}
    exemplars = [
        owner
        | {"class_idx": i, "concept_idx": concept, "exemplar_rank": place, "sample_id": "s"}
        | {"image_id": f"{i}_{place}", "rel_path": f"train/{i}_{place}.JPEG", "extra": [1]}
        | {"width": 500, "height": 375, "patch_id": 195, "activation": 1 / place}
        for place in (2, 1)
        for i in classes
        for concept in range(rank)
    ]
    pq.write_table(pa.Table.from_pylist(exemplars), folder / "exemplars.parquet")
    diagnostics = [owner | {"class_idx": i, "relative_error": 0.5, "gap": np.nan} for i in classes]
    pq.write_table(pa.Table.from_pylist(diagnostics), folder / "diagnostics.parquet")
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"schema_version": 1} | config))
    return folder


def write_dataset(root):
    tag = {"pretrained_tag": "augreg2_in21k_ft_in1k"}
    config = {"model_id": "vit", "rank": 8, "block_number": 9, "identity": tag}
    write_published(root / "banks/vit_b16", config=config)
    write_published(root / "banks/deit_b16_distilled", (1, 2), rank=4, model_id="deit_distilled")
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(root)}\n"
        for path in root.glob("banks/*/*")
    ]
    (root / "checksums").mkdir()
    (root / "checksums/sha256sums.txt").write_text("".join(lines))
    return root


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
