"""Checks for the authors of handlers."""

from streamproc.testing._check import CheckFailed, check_handler
from streamproc.testing._replay import replay

__all__ = ["CheckFailed", "check_handler", "replay"]
