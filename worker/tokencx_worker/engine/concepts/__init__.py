"""The concept methods, Token-CX and PLACE, and the measures of how much a concept matters."""
