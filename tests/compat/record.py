"""Records what a release documents and stores, for the tests beside this file to hold later ones to.

Run it once for each release, with the Python of a checkout of that release. It needs the URL of an empty
Postgres database, and `pg_dump` on the PATH:

    git worktree add ../release COMMIT && make -C ../release .venv/dev.installed
    ../release/.venv/bin/python tests/compat/record.py tests/compat/COMMIT postgresql://...

A recorded store is never made again. Only the latest release's names.json and flags.json are kept.
"""

import contextlib
import gzip
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import surface
from stores import ARGUMENTS, ENVIRONMENT, KEY
from wire import ask, dial

NUMBERS = [1, 2, 3, 4, 5, 6]
#: Two boxes move right. The first leaves early, so a tracker that started afresh would call the other 1.
BOXES = [
    {"detections": [[n, 0, n + 50, 90, 0.9, 0]] * (n < 5) + [[n + 300, 0, n + 350, 90, 0.9, 0]] * (n > 1)}
    for n in range(16)
]
#: Each kind of session, with its handler, options and frames. These take a checkpoint at every frame.
CHECKPOINTED = {
    "tensors": ("recurrent", {}, NUMBERS),
    "pieces": ("recurrent", {"ballast_bytes": 4_500_000}, NUMBERS),
    "chain": ("chain", {"gain": 3}, NUMBERS),
}
#: Only a clean stop saves this one's last frames.
TRACKING = {"tracking": ("tracking", {}, BOXES)}


@contextlib.contextmanager
def server(store, ended_by):
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "streamproc", "serve", *ARGUMENTS, "--port=0", store],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(ended_by)


def leave(url, name, handler, options, frames):
    """Leave a session three frames short of its end, and note what an undisturbed one answers to those."""
    path, sent = f"/v1/streams/{handler}/{name}", len(frames) - 3
    with dial(url + path, KEY) as kept, dial(f"{url}{path}-undisturbed", KEY) as whole:
        opened = ask(kept, "open", options=options)
        ask(whole, "open", options=options)
        for seq, frame in enumerate(frames[:sent]):
            ask(kept, "frame", seq=seq, data=frame)
        results = [ask(whole, "frame", seq=seq, data=frame)["data"] for seq, frame in enumerate(frames)]
        ask(whole, "close")
    return {
        "path": path,
        "token": opened["token"],
        "uid": opened["uid"],
        "options": options,
        "sent": sent,
        "frames": frames[sent:],
        "results": results[sent - 1 :],
    }


def leave_each(url, kinds, prefix=""):
    """Two sessions of each kind, since resuming one and adopting one each use it up."""
    names = {f"{prefix}{kind}-{way}": kinds[kind] for kind in kinds for way in ("resumed", "adopted")}
    return {name: leave(url, name, *kind) for name, kind in names.items()}


def leave_closed(url):
    """Close a session and cut its connection, so that the server keeps the final result for the client."""
    path = "/v1/streams/recurrent/closed"
    with dial(url + path, KEY) as connection:
        token = ask(connection, "open")["token"]
        ask(connection, "frame", seq=0, data=7)
        final = ask(connection, "close")["data"]
        connection.socket.shutdown(socket.SHUT_RDWR)
    return {"path": path, "token": token, "sent": 1, "final": final}


def record_folder(archive, kinds, ended_by):
    with tempfile.TemporaryDirectory() as folder:
        with server(f"--state-dir={folder}", ended_by) as url:
            sessions = leave_each(url, kinds)
        shutil.make_archive(str(archive), "zip", folder)
    return sessions


def record_database(file, database):
    """One gateway stops cleanly. The other is killed, and so is still its sessions' owner."""
    with server(f"--state-db={database}", signal.SIGTERM) as url:
        sessions = leave_each(url, CHECKPOINTED | TRACKING) | {"closed": leave_closed(url)}
    with server(f"--state-db={database}", signal.SIGKILL) as url:
        sessions |= leave_each(url, CHECKPOINTED, "killed-")
    flags = "--inserts", "--no-owner", "--no-unlogged-table-data"
    dump = subprocess.check_output(["pg_dump", *flags, database], text=True)
    # Without psql's own commands, any client can run it.
    file.write_bytes(gzip.compress(re.sub(r"(?m)^\\.*\n", "", dump).encode(), mtime=0))
    return sessions


def record(out, database):
    out.mkdir(exist_ok=True)
    tables = {
        "names": surface.documented_names(),
        "flags": surface.documented_flags(),
        "stopped": record_folder(out / "stopped", CHECKPOINTED | TRACKING, signal.SIGTERM),
        # These sessions are left in SQLite's write-ahead log.
        "killed": record_folder(out / "killed", CHECKPOINTED, signal.SIGKILL),
        "postgres": record_database(out / "postgres.sql.gz", database),
    }
    for name, table in tables.items():
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (out / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]), sys.argv[2])
