"""The table-driven adapter through which every Python kernel is called.

roles.py maps parameter names to roles, and roles to values. BoundKernel makes the calls, as its
Settings describe. Those come from inference, from a contract, or from a Preset.
"""
