"""The list of streams, and watching one of them."""

import base64
import contextlib

import pytest

from streamproc._protocol import codec
from streamproc.media import Decoder, packets
from tests.console import clips
from tests.console.handlers import MARKUP
from tests.console.steps import EDGES, assert_no_markup, expect, press, watch
from tests.servers import eventually

SIZE = [clips.WIDTH, clips.HEIGHT]


def test_the_list_is_searched_and_paged_by_keyboard(page, server, client):
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(client.session("total", f"many-{n:02}")) for n in range(60)]
        page.goto(server.http)
        links = page.locator("tbody a")
        expect(links.first).to_be_visible()
        page.keyboard.type("/MANY-")
        expect(page.locator(".range")).to_have_text("1\N{EN DASH}50 of 60")
        press(page, "Next")
        expect(links).to_have_text([f"many-{n}" for n in range(50, 60)])
        page.keyboard.type("/many-57")
        expect(links).to_have_text(["many-57"])
        expect(page.locator("tbody .state")).to_have_text("No frames yet")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator("#watch .state")).to_have_text("No frames yet")
        sessions[57].submit({"echo": MARKUP}).result()
        expect(page.locator("#watch .answers span").last).to_have_text(f'"{MARKUP}"')
        assert_no_markup(page)
        sessions[57].detach()
        expect(page.locator("tbody .state")).to_have_text("Asleep")
        press(page, "Close")
        expect(links).to_be_focused()


def test_captions_are_shown_and_go_on_when_the_stream_comes_back(page, server, client):
    with client.session("speech", "call", options={"sample_rate": 8}) as session:
        watch(page, server, "speech", "call")
        session.submit(bytes(8)).result()
    expect(page.locator("#watch .finals span")).to_have_text([f"0 Hz {MARKUP}", "last words"])
    with client.session("speech", "call", options={"sample_rate": 8}):
        expect(page.locator("#watch .mark").first).to_have_text("Fresh start")
        page.reload()
        expect(page.locator("#watch .finals span").nth(1)).to_have_text("last words")
    assert_no_markup(page)


# Each frame is given its number, and each picture shows its number by where the square is.
PAIRS = """async (frames) => {
  const [{Video}, {decode}] = await Promise.all(["video", "msgpack"].map((x) => import(`./console/${x}.js`)));
  Object.assign(window, {pairs: [], explained: ""});
  const video = new Video({
    explain: (text) => (explained = text),
    show(picture, number) {
      const pen = new OffscreenCanvas(...picture.size).getContext("2d");
      picture.draw(pen);
      picture.close();
      const row = new Uint32Array(pen.getImageData(0, 140, picture.size[0], 1).data.buffer);
      pairs.push([number, Math.round(row.findIndex((pixel) => (pixel & 255) > 160) / 8)]);
    },
  });
  for (const frame of decode(Uint8Array.from(atob(frames), (each) => each.charCodeAt(0)))) {
    video.add(frame, Math.round(frame.time * 10));
  }
}"""


def decode(page, server, frames):
    page.goto(server.http)
    page.evaluate(PAIRS, base64.b64encode(codec.encode(frames)).decode())


@pytest.mark.parametrize("params", ["bframes=0", "bframes=3:b-adapt=0"])
def test_each_h264_picture_meets_its_own_frame_after_a_late_start_and_a_gap(page, server, tmp_path, params):
    options = {"x264-params": f"keyint=10:scenecut=0:{params}"}
    frames = list(packets(clips.write_square(tmp_path / "square.mp4", "libx264", **options)))
    decode(page, server, frames[4:23] + frames[25:])
    eventually(lambda: page.evaluate("pairs.at(-1)?.[0] >= 45"))
    pairs = page.evaluate("pairs")
    assert all(number == shown for number, shown in pairs)
    assert {number for number, _ in pairs} >= set(range(30, 46))


@pytest.mark.slow
def test_a_picture_is_stretched_mirrored_and_turned_as_the_handler_sees_it(page, server, client, tmp_path):
    view = {"aspect": 1.5, "mirror": True, "turns": 1}
    frames = [each | view for each in packets(clips.write_square(tmp_path / "a.mp4", "libx264", bf="0"))][:9]
    decoder = Decoder()
    picture = [decoder.decode(frame) for frame in frames][-1]
    rows, columns = (picture.grey() > 200).nonzero()
    with client.session("total", "turned") as session:
        watch(page, server, "total", "turned")
        list(session.map(frames))
        canvas, row = page.locator("#watch .stage canvas"), [*picture.size, int(rows.max()) - 5]
        wanted = pytest.approx([columns.min(), columns.max()], abs=4)
        eventually(lambda: canvas.is_visible() and canvas.evaluate(EDGES, row)[0] == wanted)


@pytest.mark.slow
def test_h265_is_shown_or_the_browser_is_said_to_lack_it(page, server, client, tmp_path):
    video = clips.write_square(tmp_path / "square.mp4", "libx265", preset="ultrafast")
    with client.session("tracking", "hevc", options={"detect_every": 100}) as session:
        watch(page, server, "tracking", "hevc")
        able = page.evaluate("VideoDecoder.isConfigSupported({codec: 'hev1.1.2.L63.90'})")["supported"]
        list(session.map(packets(video)))
        if able:
            eventually(lambda: page.locator("#watch .stage canvas").evaluate(EDGES, [*SIZE, 140])[0])
        else:
            expect(page.locator(".explanation")).to_contain_text("cannot decode H.265 (hev1.1.2.L63.90)")
