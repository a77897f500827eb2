"""Explains a torch module in memory, with no server. Torch is imported on the first call."""

from tokencx.notebook.explainer import Explainer, explain

__all__ = ["Explainer", "explain"]
