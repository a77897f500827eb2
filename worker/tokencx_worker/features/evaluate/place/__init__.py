"""PLACE's own metrics: its objectives and sparse autoencoders, fitted and scored on a folder."""
