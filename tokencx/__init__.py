"""Shows why a vision model gave an image its class."""
