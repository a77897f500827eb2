"""What the API and the worker agree on. Never imports torch."""

VERSION = "0.2.0"  # here, since the source is installed under two names
