"""What record.py saved of each release, in a folder that is named after the release's commit."""

import json
from pathlib import Path

HERE = Path(__file__).resolve().parent
#: The first release's state folder, and the sessions in it.
FOLDER = HERE / "0d92833"
SESSIONS = json.loads((FOLDER / "sessions.json").read_text())

LATEST = HERE / "f549280"
NAMES, FLAGS = (json.loads((LATEST / f"{name}.json").read_text()) for name in ("names", "flags"))
