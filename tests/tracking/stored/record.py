"""Wrote handler-2.pickle and the site-1 files with commit f549280. They are never made again.

It ran in a checkout of that commit, with its Python, as `PYTHONPATH=. python record.py FOLDER`.
"""

import pickle
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from tests.commands.conftest import SQUARES, Camera
from tests.commands.sites import LINE, Track, rows

from streamproc.media import packets
from tests.servers import Server
from tests.tracking.driving import opened, step
from tests.tracking.scenes import Squares, scene, write_video

out, scratch = Path(sys.argv[1]), Path(tempfile.mkdtemp())
H264 = {"codec": "libx264", "pixels": "yuv420p", "crf": "15"}

# The squares go out and back. At the snapshot, red has crossed the door and is at the till, in mid-group.
images = [scene(40 - abs(40 - n)) for n in range(80)]
frames = list(packets(write_video(scratch / "a.mp4", images, group=25, **H264)))
places = {"lines": {"door": [[60, 0], [60, 60]]}, "zones": {"till": [[0.5, 0], [1, 0], [1, 0.5], [0.5, 0.5]]}}
stream = opened(handler := Squares(), detect_rate=10, **places)
before = [step(handler, stream, frame) for frame in frames[:38]]
snapshot = pickle.loads(pickle.dumps(handler.snapshot(stream.state)))
after = [step(handler, stream, frame) for frame in frames[38:]]
events = [event for result in before for event in result["events"]]
saved = {"snapshot": snapshot, "events": events, "frames": frames[38:], "results": after}
(out / "handler-2.pickle").write_bytes(pickle.dumps(saved))

# A site whose receiver `late` cannot be written to, so that its events wait.
camera = Camera(write_video(scratch / "a.ts", images, **H264).read_bytes())
threading.Thread(target=camera.serve_forever, daemon=True).start()
camera.up.set()
(site := scratch / "site.toml").write_text(
    f'[cameras.gate]\nsource = "{camera.url}"\n{LINE}\n'
    '[receivers.log]\nfile = "events.jsonl"\n[receivers.late]\nfile = "."\n'
)
server = Server(SQUARES)
with Track(site, "--server", server.url) as track:
    track.until(lambda: len(rows(scratch / "events.jsonl")) >= 5)
    track.terminate()
    track.wait()
server.kill()
shutil.copy(scratch / "site.sqlite", out / "site-1.sqlite")
shutil.copy(scratch / "events.jsonl", out / "site-1.jsonl")
