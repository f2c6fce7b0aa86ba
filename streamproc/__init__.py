"""A model server for streams that have memory."""

from streamproc.errors import BadFrame, BadOptions, Error, SetupError
from streamproc.handler import Handler, Stream, batched

__all__ = ["BadFrame", "BadOptions", "Error", "Handler", "SetupError", "Stream", "batched"]
