"""Rewrites the package's embeddings of the built-in texts. Run it after a change of `words.toml`.

Only the texts that are new go through SigLIP.
"""

from tokencx_bank_store.paths import BUNDLED
from tokencx_bank_store.search import ANY_TEXT
from tokencx_bank_store.text_embeddings import FILE, write_embeddings
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.settings import load_settings
from tokencx_worker.features.name.choosing import built_in_texts
from tokencx_worker.features.name.siglip import Siglip


def bundled_texts() -> list[str]:
    """Return the texts that naming, searches and audits need, whatever the user's classes are."""
    vocabulary = read_vocabulary()
    return sorted({*built_in_texts(vocabulary), *ANY_TEXT, *vocabulary.scenes.values()})


if __name__ == "__main__":
    texts = bundled_texts()
    rows = Siglip(load_settings()).texts(texts).numpy()
    write_embeddings(BUNDLED / FILE, dict(zip(texts, rows, strict=True)))
