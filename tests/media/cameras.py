"""Network cameras on loopback. Each visit gets its own video at once, and is then cut off."""

import http.server
import itertools
import re
import socketserver
import struct
import threading

import av

from tests.media.clips import image_file


class Camera(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler, visits):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        #: Without any left, the camera is out of order.
        self.visits = list(visits)
        #: Set by a client that comes back for more, and so has read all that there was.
        self.turned_away = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def close(self):
        self.shutdown()
        self.server_close()


class Mjpeg(http.server.BaseHTTPRequestHandler):
    """A visit is a list of images, or an HTTP status."""

    def do_GET(self):
        if not self.server.visits:
            self.server.turned_away.set()
            return self.send_error(503)
        if isinstance(visit := self.server.visits.pop(0), int):
            return self.send_error(visit)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=edge")
        self.end_headers()
        for jpeg in map(image_file, visit):
            head = b"--edge\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            self.wfile.write(head + jpeg + b"\r\n")


class Rtsp(socketserver.StreamRequestHandler):
    """A visit is what `rtp` gives. It is sent inside the TCP connection."""

    sdp = b"v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"

    def handle(self):
        if not self.server.visits:
            return self.server.turned_away.set()
        while request := list(itertools.takewhile(bytes.strip, self.rfile)):
            method, body = request[0].split()[0], b""
            head = b"RTSP/1.0 200 OK\r\nSession: 1\r\n" + next(x for x in request if x.startswith(b"CSeq"))
            if method == b"DESCRIBE":
                body = self.sdp
            elif method == b"SETUP":
                head += next(x for x in request if x.startswith(b"Transport"))
            self.wfile.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            if method == b"PLAY":
                return self.wfile.write(self.server.visits.pop(0))


def rtp(path, start=0, leap=(0, 0), clock_step=None):
    """The H.264 of an MPEG-TS file, from that packet on.

    `leap` is a packet's number, and the seconds by which the timestamps leap there. With `clock_step`, they
    do not: only the wall clock in the camera's reports does.
    """
    with av.open(str(path)) as container:
        pictures = [(packet.pts, bytes(packet)) for packet in container.demux(video=0) if packet.size]
    messages, sequence = [], itertools.count()
    for number, (pts, data) in enumerate(pictures[start:]):
        ticks = pts + 900_000 + (number >= leap[0]) * 90_000 * leap[1]
        if clock_step and number in (0, clock_step[0]):
            seconds = 3_900_000_000 + pts / 90_000 + bool(number) * clock_step[1]
            messages.append((1, struct.pack("!BBHIQIII", 0x80, 200, 6, 1, int(seconds * 2**32), ticks, 0, 0)))
        for unit in data.split(b"\0\0\1")[1:]:
            header = struct.pack("!BBHII", 0x80, 96 | (unit[0] & 31 in (1, 5)) << 7, next(sequence), ticks, 1)
            messages.append((0, header + unit.rstrip(b"\0")))
    return b"".join(struct.pack("!cBH", b"$", channel, len(data)) + data for channel, data in messages)


def web(body_of, framing="length"):
    """A handler that answers with `body_of(request)`: bytes, an iterator of bytes, or an HTTP status.

    `framing` is "ranges", "length", "chunks", "close", or a false length to announce.
    """

    class Web(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_):
            pass

        def do_GET(self):
            if isinstance(body := body_of(self), int):
                self.send_response(body)
                self.send_header("WWW-Authenticate", getattr(self, "challenge", "Basic"))
                self.send_header("Connection", "close")
                return self.end_headers()
            wanted = framing == "ranges" and re.match(r"bytes=(\d+)-", self.headers.get("Range", ""))
            self.send_response(206 if wanted else 200)
            if wanted:
                self.send_header("Content-Range", f"bytes {wanted[1]}-{len(body) - 1}/{len(body)}")
                body = body[int(wanted[1]) :]
            if framing == "chunks":
                self.send_header("Transfer-Encoding", "chunked")
            elif framing != "close":
                self.send_header("Content-Length", framing if isinstance(framing, int) else len(body))
            self.end_headers()
            self.close_connection |= framing not in ("ranges", "length")
            for part in itertools.chain([body] if isinstance(body, bytes) else body, [b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part) if framing == "chunks" else part)

    return Web


def take(source, count):
    frames = list(itertools.islice(source, count))
    source.close()
    assert list(source) == []
    return frames
