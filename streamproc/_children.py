"""How streamproc starts a process of its own: the command line, and what it inherits of the environment."""

import os
import sys

API_KEYS, ADMIN_KEYS = "STREAMPROC_API_KEYS", "STREAMPROC_ADMIN_KEYS"
STATE_DB, STATE_SECRET = "STREAMPROC_STATE_DB", "STREAMPROC_STATE_SECRET"
#: The server's secrets. No child gets them.
SECRETS = (API_KEYS, ADMIN_KEYS, STATE_DB, STATE_SECRET)
_TO_START_PYTHON = ("PATH", "PYTHONPATH", "PYTHONHOME", "HOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


def command(module: str, *arguments: object) -> list[str]:
    """Runs a module in this Python. With `-P`, a file in the working folder cannot shadow a library."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment() -> dict[str, str]:
    """This process's environment without the secrets, and with its additions to the module path."""
    inherited = {name: value for name, value in os.environ.items() if name not in SECRETS}
    # Python's own folders are left out, since a handler may start another version of Python.
    own = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    added = [folder for folder in map(os.path.abspath, sys.path) if not folder.startswith(own)]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return inherited | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*added, *given]))}


def server_environment() -> dict[str, str]:
    """For a private server, which the user's own settings must not reach. It shares the model cache."""
    return {
        name: value
        for name, value in environment().items()
        if not name.startswith("STREAMPROC_") or name == "STREAMPROC_CACHE"
    }


def minimal_environment() -> dict[str, str]:
    """For a child that parses clients' data: only what Python needs to start, and one thread."""
    kept = {name: value for name, value in environment().items() if name in _TO_START_PYTHON}
    return kept | {"OMP_NUM_THREADS": "1"}
