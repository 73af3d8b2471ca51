"""Infers the interface of a target that has no kind.

Probes produce Settings, the [interface] table of a contract. Calls are then made by a BoundKernel
built from those settings alone, so a contract that stores them reproduces the inferred behaviour.
"""
