"""Checks the attention calls of a running program."""
