"""Works off jobs of photos in chunks, for `tokencx worker` and `tokencx serve` alike."""
