"""Plain mode, with no SDK. Start `streamproc serve tracking`, and run this beside a frame.jpg."""

from websockets.sync.client import connect

with connect("ws://127.0.0.1:8765/v1/plain/tracking/gate-3") as socket, open("frame.jpg", "rb") as image:
    for message in [image.read()] * 3 + ["close"]:
        socket.send(message)
    print(*socket, sep="\n")
