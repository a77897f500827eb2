"""Users' own models: reading a source, checking it, storing it, and giving it a head."""
