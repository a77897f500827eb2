"""Jobs: many photos, or a build, accepted now and worked off later."""
