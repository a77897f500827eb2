"""The recipes. A new one is one file here and one line in `RECIPES`.

Stored banks name their recipe, so what a released recipe computes must never change.
"""

from dataclasses import replace

from tokencx_worker.engine.concepts.recipes.parts import PARTS
from tokencx_worker.engine.concepts.recipes.published import PUBLISHED
from tokencx_worker.engine.concepts.recipes.smooth_parts import SMOOTH_PARTS
from tokencx_worker.engine.networks.rules import LIBRA

RECIPES = {
    "published": PUBLISHED,
    "balanced": replace(PUBLISHED, rules=LIBRA),
    "parts": PARTS,
    "smooth_parts": SMOOTH_PARTS,
}
RECIPE_WITHOUT_BANK = "smooth_parts"  # the default of new banks, whose saliency needs no basis
