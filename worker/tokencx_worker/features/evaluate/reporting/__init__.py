"""From scores to means, intervals and files."""
