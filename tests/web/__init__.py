"""A package, so that its browser and its event loop end before other tests begin."""
