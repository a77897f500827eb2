"""Jobs on disk: their records, their chunks of photos and their heartbeats."""
