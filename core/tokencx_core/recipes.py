"""The recipes that a build may name. The engine holds what they compute."""

from typing import Literal

RecipeName = Literal["published", "balanced", "parts"]
DEFAULT_RECIPE: RecipeName = "parts"
