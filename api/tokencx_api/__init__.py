"""The HTTP side: routes, limits, pictures and export formats. Never imports torch."""
