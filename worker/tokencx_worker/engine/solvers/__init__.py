"""Non-negative least squares and non-negative matrix factorisation."""
