"""What every report shares: one page with its pictures inside, and no script."""
