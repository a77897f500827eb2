"""The service as an ML backend of Label Studio."""

from tokencx_api.label_studio.routes import router

__all__ = ["router"]
