"""Holds the bias classes, as in xformers."""
