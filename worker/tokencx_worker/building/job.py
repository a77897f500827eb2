"""The released path of `run`."""

from tokencx_worker.jobs.child import run

__all__ = ["run"]
