"""How the servers that wrote the recorded stores were set up. Those that read them are set up alike."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent

KEY = "a-user"
ENVIRONMENT = {"STREAMPROC_API_KEYS": KEY, "STREAMPROC_STATE_SECRET": "a secret for tests"}
ARGUMENTS = [
    f"recurrent={_HERE / 'handlers.py'}:Ordered",
    f"chain={_HERE / 'stages.py'}:Chain",
    *("tracking", "--set=tracking.model=none", "--device=cpu", "--detached-seconds=600"),
]
