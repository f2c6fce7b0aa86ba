"""Imports that need an optional part of the install."""

import contextlib
from collections.abc import Iterator

from streamproc.errors import SetupError


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing module into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"this needs the '{extra}' extra (there is no module '{error.name}'); "
            f'in the streamproc checkout, run: pip install ".[{extra}]"'
        ) from error
