"""The models and folders that the examples of `docs/notebook.md` take for granted."""

from pathlib import Path

import numpy as np
from torch import nn

from tests.notebook.support import body, class_folders, small
from tests.worker.models.support import coloured, seeded

LABELS = ["cat", "dog", "fox"]


def notebook_setting():
    """Write the folders into the working directory, and return the variables."""
    import transformers as hf

    for split in ("train", "val"):
        class_folders(Path(split), LABELS, count=10 if split == "val" else 5)
    for folder, count in (("stripes", 10), ("random", 20)):
        Path(folder).mkdir()
        for seed in range(count):
            colour = np.random.default_rng([count, seed]).integers(40, 210, 3)
            coloured(colour, seed).save(f"{folder}/{seed}.png")
    (model := small("cnn")).pretrained_cfg["label_names"] = LABELS
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in _DETR.items()}
    config = hf.DetrConfig(
        backbone_config=hf.ResNetConfig(**stages), d_model=16, num_queries=5, **sizes
    )
    return {
        "model": model,
        "detr": hf.DetrForObjectDetection(config).eval(),
        "processor": hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}),
        "segmenter": seeded(nn.Sequential, *body()[:-2], nn.Conv2d(16, 3, 1)),
        "encoder": seeded(body),
    }


_DETR = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
