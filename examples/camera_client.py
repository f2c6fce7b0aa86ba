"""A camera box: push frames to a server, and say who comes and goes. It needs no torch.

streamproc serve tracking
python examples/camera_client.py rtsp://camera.local/stream     # or a file, or 0 for a webcam
"""

import argparse
import math

import streamproc
from streamproc.media import packets

parser = argparse.ArgumentParser()
parser.add_argument("source")
parser.add_argument("--server", default="ws://127.0.0.1:8765")
parser.add_argument("--name", default="gate-3")
args = parser.parse_args()

seen = {}
with streamproc.connect(args.server) as client:
    # The camera's own H.264 is far cheaper to send than JPEGs.
    camera = packets(args.source, wait=True, reconnect_for=math.inf)
    # A camera's mode is "live": when the server is behind, old frames are dropped instead of queued.
    with client.session("tracking", args.name, mode=camera.mode, on_lost="reopen") as session:
        for outcome in session.outcomes(camera):
            if outcome.dropped:
                continue
            when = f"{outcome.frame['time']:7.2f} s"
            if outcome.error:
                print(when, outcome.error)
                continue
            for track in outcome.result["tracks"]:
                if track["id"] not in seen:
                    seen[track["id"]] = f"{track['label']} #{track['id']}"
                    print(when, seen[track["id"]], "came")
            for ended in outcome.result["ended"]:
                if ended in seen:
                    print(when, seen.pop(ended), "left")
