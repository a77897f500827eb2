"""`tokencx evaluate`: scores the maps of explanation methods, or PLACE's concepts, on photos."""
