"""The check that a model's outputs are usable numbers."""

from torch import Tensor

from tokencx_core.errors import TokencxError


def finite(values: Tensor) -> Tensor:
    """Return `values`, or raise a `TokencxError` if any of them is NaN or infinite."""
    # A finite sum proves it at a fraction of the cost. A sum can also overflow, so look again.
    if not values.detach().sum().isfinite() and not values.isfinite().all():
        raise TokencxError(
            "The model gave a number that is not finite. Check its weights and its input, and "
            "if it runs in fast precision, try the precision exact."
        )
    return values
