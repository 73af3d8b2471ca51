"""A stand-in for xformers."""
