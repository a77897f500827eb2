"""A model and a bank in memory: inputs and targets go in, and arrays come out."""

from tokencx_bank_store.memory import ConceptBank, MemoryBank
from tokencx_worker.explainer.concept_methods import Activations
from tokencx_worker.explainer.model_explainer import ModelExplainer

__all__ = ["Activations", "ConceptBank", "MemoryBank", "ModelExplainer"]
