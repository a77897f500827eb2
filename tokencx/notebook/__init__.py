"""Explains a torch module in memory, with no server. Torch is loaded on the first call."""

from tokencx.notebook.explainer import Explainer, ModelArguments
from tokencx.notebook.one_call import explain

__all__ = ["Explainer", "ModelArguments", "explain"]
