"""Checks attention kernels that are called from Python. See docs/python.md."""

from attncheck.command import CheckError, CheckFailed, check
from attncheck.declaration import Declaration as backend
from attncheck.monitoring.monitor import Monitor, MonitorError, MonitorWarning, monitor
from attncheck.oracle import Reference, assert_close, reference

__all__ = [
    "CheckError",
    "CheckFailed",
    "Monitor",
    "MonitorError",
    "MonitorWarning",
    "Reference",
    "assert_close",
    "backend",
    "check",
    "monitor",
    "reference",
]
