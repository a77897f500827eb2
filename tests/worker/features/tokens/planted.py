"""Token grids whose concepts are known: a few planted tokens among frequent background ones."""

import json

import numpy as np
from safetensors.numpy import save_file

ENTRIES, CHANNELS, SIDE = 128, 64, 8
BACKGROUND, PLANTED, CELLS = 12, 4, 5  # tokens of the background; of a concept; cells an image
CONCEPTS = ["tench", "church", "golf ball"]
CODEBOOK = np.random.default_rng(0).normal(size=(ENTRIES, CHANNELS)).astype(np.float32)


def own(concept):
    start = BACKGROUND + concept * PLANTED
    return list(range(start, start + PLANTED))


def grids(labels, seed, mixed=False):
    """Three cells in four are background, the others rare.

    An image has one of its concept's tokens in all its planted cells. If they are `mixed`, an
    extractor can do without some of the tokens.
    """
    rng = np.random.default_rng(seed)
    shape = len(labels), SIDE * SIDE
    rare = rng.integers(BACKGROUND + len(CONCEPTS) * PLANTED, ENTRIES, shape)
    tokens = np.where(rng.random(shape) < 0.75, rng.integers(BACKGROUND, size=shape), rare)
    for at, (row, label) in enumerate(zip(tokens, labels, strict=True)):
        cells = rng.choice(len(row), CELLS, replace=False)
        row[cells] = rng.choice(own(label), CELLS) if mixed else own(label)[at % PLANTED]
    return tokens.reshape(-1, SIDE, SIDE)


def write_labelled(path, each=150, seed=0, mixed=False):
    labels = np.repeat(np.arange(len(CONCEPTS)), each)
    tensors = {"tokens": grids(labels, seed, mixed), "labels": labels, "codebook": CODEBOOK}
    save_file(tensors, path, {"concepts": json.dumps(CONCEPTS)})
    return path


def write_neutral(path, counts, seed):
    """`counts` maps a label to its number of images. The file holds no labels."""
    labels = np.repeat(list(counts), list(counts.values()))
    save_file({"tokens": grids(labels, seed), "codebook": CODEBOOK}, path)
    return path
