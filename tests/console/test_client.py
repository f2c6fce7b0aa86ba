"""streamproc.js in a real browser, against a real server, behind a proxy with a path prefix."""

import json
import random
from itertools import accumulate

import pytest

import streamproc
from streamproc._protocol import codec
from streamproc._protocol.shedding import Shedder
from tests.console.handlers import TOTAL
from tests.servers import eventually

pytestmark = pytest.mark.slow

SETUP = """async () => {
  Object.assign(window, await import("./console/streamproc.js"), {states: [], mostFlying: 0});
  window.client = connect();
  window.start = async (id, settings) => {
    window.session = await client.session("total", id, {onState: (state) => states.push(state), ...settings});
  };
  window.outcome = (promise) => promise.catch((error) => error.code ?? error.name);
  window.send = (frames) => Promise.all(frames.map((frame) => outcome(session.submit(frame))));

  const {decode} = await import("./console/msgpack.js");
  const sendBytes = WebSocket.prototype.send;
  WebSocket.prototype.send = function (bytes) {
    const {type, seq, ack} = decode(bytes);
    if (type === "frame") mostFlying = Math.max(mostFlying, seq + 1 - ack);
    sendBytes.call(this, bytes);
  };
}"""


def load(page, proxy):
    page.goto(proxy.url)
    page.evaluate(SETUP)
    return proxy


def test_only_a_secure_url_is_dialled_with_tls(page, proxy):
    load(page, proxy)
    script = "url => connect(url).session('total', url).then((session) => session.submit(3))"
    assert page.evaluate(script, proxy.url.replace("http", "ws", 1)) == page.evaluate(script, proxy.url)


def submit_once_cut_off(page):
    """A frame that is sent before the page sees the cut is in flight, and a fresh start drops those."""
    eventually(lambda: page.evaluate("session.state") == "reconnecting")
    page.evaluate("void (window.later = send([1]))")


@pytest.fixture
def proxy(page, proxy_to, server):
    return load(page, proxy_to(server))


def test_values_cross_in_both_directions(page, proxy):
    page.evaluate("start('a/b ?#%é')")
    values = [None, True, 0, 127, 128, 300, -1, -33, -200, -70_000, 70_000, 2**31, -(2**40), 2**53 - 1, 0.1]
    values += ["", "\ufeffé😀", "x" * 40, "x" * 300, "x" * 70_000, list(range(20)), [[], {}]]
    values += [{str(key): key for key in range(20)}]
    assert page.evaluate("(values) => session.submit({echo: values})", values) == values

    described = page.evaluate("""session.submit({describe: [
      new Uint8Array([0, 1, 2]).subarray(1), new Int16Array([9, -2, 3]).subarray(1), 2n ** 63n,
      new NDArray(new Uint8Array([1, 2]), [1, 2]), new Map([[1, 2.5]]), {gone: undefined}]})""")
    assert described == [
        r"b'\x01\x02'",
        "array([-2,  3], dtype=int16)",
        str(2**63),
        "array([[1, 2]], dtype=uint8)",
        "{1: 2.5}",
        "{}",
    ]
    made = page.evaluate("""session.submit({make: 1}).then(([floats, flags, map]) => [
      floats.data.constructor.name, [...floats.data], floats.shape, flags.dtype, [...flags.data], `${map[7]}`
    ])""")
    assert made == ["Float32Array", [0, 1, 2, 3, 4, 5], [2, 3], "|b1", [1, 0], str(2**63)]
    keys = """session.submit({echo: JSON.parse('{"__proto__": {"a": 1}}')}).then(Object.keys)"""
    assert page.evaluate(keys) == ["__proto__"]


def test_a_lossless_session_keeps_to_the_window_and_to_the_order(page, proxy):
    page.evaluate("start('window', {options: {start: 100}})")
    results = page.evaluate("""async () => {
      const results = send([1, 2, "bad", 3, 4, 5, 6, 7, 8, 9]);
      await session.room();
      return [session.pending <= 4, await results, await session.close(), await send([1])];
    }""")
    totals = [101, 103, "bad_frame", 106, 110, 115, 121, 128, 136, 145]
    assert results == [True, totals, {"total": 145}, ["error"]]
    assert page.evaluate("[mostFlying, states]") == [4, ["open", "closed"]]


def test_a_live_session_keeps_only_its_newest_unsent_frame(page, proxy):
    page.evaluate("start('live', {mode: 'live'})")
    results = page.evaluate("""() => {
      const kept = [1, 1, 1, 1, 1].map((frame) => session.submit(frame, {keep: true}));
      return Promise.all([Promise.all(kept), send([10, 10, 10, {skipped: true}])]);
    }""")
    assert results == [[1, 2, 3, 4, 5], ["dropped", "dropped", "dropped", 3]]
    assert page.evaluate("mostFlying") == 4


def test_partials_cancels_and_timeouts(page, proxy):
    page.evaluate("start('partials')")
    results = page.evaluate("""async () => {
      const [seen, stop] = [[], new AbortController()];
      return [
        await session.submit({count: 3}, {onPartial: ({data}) => seen.push(data)}), seen,
        await outcome(session.submit({count: 1e5}, {signal: stop.signal, onPartial: () => stop.abort()})),
        await outcome(session.submit({count: 1e5}, {timeout: 0.01})),
        await send([new Uint8Array(200000), 5]),
        await session.submit({"until stopped": 1}, {stop: AbortSignal.abort()}),
      ];
    }""")
    assert results == ["counted", [0, 1, 2], "cancelled", "deadline", ["too_large", 5], "stopped"]


def test_refusals_have_their_codes(page, proxy, server):
    page.evaluate("start('taken')")
    codes = page.evaluate("""Promise.all([
      client.session("nope", "a"), client.session("total", "b", {options: {nope: 1}}),
      client.session("total", "taken"), client.session("total", ".."),
      connect("/elsewhere").session("total", "c"), (async () => session.submit(new Blob()))(),
    ].map(outcome))""")
    assert codes == ["unknown_handler", "bad_options", "stream_busy", "setup", "unavailable", "TypeError"]
    assert page.evaluate("session.abort(), outcome(session.closed)") == "cancelled"
    eventually(lambda: page.evaluate("client.streams({search: 'taken'})") == [])


def test_cuts_lose_and_repeat_nothing(page, proxy):
    page.expose_function("cut", proxy.cut)
    page.evaluate("start('cuts')")
    results = page.evaluate("""async () => {
      const results = [];
      for (let frame = 0; frame < 300; frame++) {
        await session.room();
        results.push(session.submit(frame));
        if (frame % 100 === 50) await cut();
      }
      return [await Promise.all(results), await session.close()];
    }""")
    assert results == [list(accumulate(range(300))), {"total": sum(range(300))}]
    assert proxy.dials >= 4
    assert "reconnecting" in page.evaluate("states")


def test_a_half_open_link_is_replaced_but_a_slow_model_is_not(page, proxy):
    page.evaluate("start('silent')")
    assert page.evaluate("send([1, {sleep: 2.2}])") == [1, "slept"]
    assert proxy.dials == 1
    proxy.silence()
    assert page.evaluate("send([2, 3])") == [3, 6]
    assert proxy.dials >= 2


def test_it_gives_up_after_reconnect_for(page, proxy):
    page.evaluate("client = connect(undefined, {reconnectFor: 0.2}), start('gone')")
    proxy.refusing = True
    proxy.cut()
    assert page.evaluate("send([1])") == ["unavailable"]
    assert page.evaluate("states") == ["open", "reconnecting", "failed"]


def test_a_lost_session_fails_unless_it_may_reopen(page, proxy, server):
    page.evaluate("start('strict').then(() => send([5])).then(() => { window.strict = session; })")
    uid = page.evaluate("start('lenient', {onLost: 'reopen'}).then(() => send([5])).then(() => session.uid)")
    proxy.refusing = True
    proxy.cut()
    with streamproc.connect(server.url) as other:
        for name in ("strict", "lenient"):
            eventually(lambda name=name: takes_over(other, name))
    submit_once_cut_off(page)
    proxy.refusing = False
    assert page.evaluate("outcome(strict.closed)") == "session_lost"
    assert page.evaluate("later") == [1]
    assert page.evaluate("session.uid") != uid


def test_a_fresh_start_drops_the_frames_in_flight_and_sends_those_that_waited(page, proxy, server):
    page.evaluate("start('afresh', {onLost: 'reopen'}).then(() => send([5]))")
    proxy.refusing = True
    proxy.silence()
    page.evaluate("void (window.later = send([1, 1, 1, 1, 2, 3]))")
    proxy.cut()
    with streamproc.connect(server.url) as other:
        eventually(lambda: takes_over(other, "afresh"))
    proxy.refusing = False
    assert page.evaluate("later") == ["dropped"] * 4 + [2, 5]


def takes_over(client, name):
    try:
        with client.session("total", name):
            return True
    except streamproc.StreamBusy:
        return False


def test_a_session_survives_a_killed_server_with_a_state_directory(page, proxy_to, serve, tmp_path):
    server = serve(TOTAL, "--state-dir", tmp_path)
    load(page, proxy_to(server))
    page.evaluate("start('durable')")
    assert page.evaluate("send([1, 'bad', 2, 3])") == [1, "bad_frame", 3, 6]
    server.kill()
    page.evaluate("void (window.later = send([4, 5]))")
    server.start()
    assert page.evaluate("later") == [10, 15]
    assert page.evaluate("session.close()") == {"total": 15}
    assert server.status()["handlers"]["total"]["replayed_frames"] > 0


@pytest.mark.parametrize("stop", ["stop", "kill"])
def test_a_session_that_may_reopen_does_so_after_a_restart(page, proxy_to, serve, stop):
    server = serve(TOTAL)
    load(page, proxy_to(server))
    page.evaluate("start('again', {onLost: 'reopen', onReopen: (cause) => (window.cause = cause.code)})")
    assert page.evaluate("send([5])") == [5]
    # This frame keeps the server stopping for a while, and refusing each new open meanwhile.
    page.evaluate("client.session('total', 'busy').then((other) => void other.submit({sleep: 0.5}))")
    getattr(server, stop)()
    submit_once_cut_off(page)
    server.start()
    assert page.evaluate("later") == [1]
    assert page.evaluate("cause") == {"stop": "shutting_down", "kill": "session_lost"}[stop]


def test_a_live_session_drops_only_the_end_of_a_stale_group(page, proxy):
    page.evaluate("start('video', {mode: 'live'})")
    results = page.evaluate("""() => {
      const video = (time, keyframe) => ({packets: [], keyframe, time});
      for (const frame of [1, 1, 1, 1]) session.submit(frame, {keep: true});
      const times = [[0, true], [0.3, false], [0.6, false], [1, true], [1.1, false], [1.2, true]];
      return send(times.map(([time, keyframe]) => video(time, keyframe)));
    }""")
    assert results[:4] == ["dropped", "dropped", "dropped", 3]
    assert results[4:] == [0, 0]


def test_frames_are_shed_exactly_as_the_python_sdk_sheds_them(page, proxy):
    rng, shedder, queue, steps, expected = random.Random(1), Shedder(), [], [], []
    for frame in range(1, 3000):
        calm = 1000 < frame < 1400  # one long group that nobody reads
        data = {"packets": [], "keyframe": not calm and rng.random() < 0.1, "time": frame / 16}
        data = data if calm else rng.choice([data] * 8 + [data | {"time": None}, 7, {"packets": []}])
        keep = not calm and rng.random() < 0.03
        expected.append(shedder.add(frame, codec.encode(data), keep))
        queue = [each for each in [*queue, frame] if each not in expected[-1]]
        taken = queue.pop(0) if queue and not calm and rng.random() < 0.6 else 0
        shedder.take(taken)
        steps.append([frame, data, keep, taken])
    replay = """async (steps) => {
      const shedder = new (await import("./console/client/shedding.js")).Shedder();
      return JSON.stringify(JSON.parse(steps).map(([frame, data, keep, taken]) =>
        [shedder.add(frame, data, keep), shedder.take(taken)][0]));
    }"""
    assert json.loads(page.evaluate(replay, json.dumps(steps))) == expected


def test_a_reloaded_page_adopts_its_stream(page, proxy):
    page.evaluate("start('till', {adopt: true, options: {start: 100}}).then(() => send([1, 2]))")
    assert page.evaluate("[session.adopted, session.options]") == [False, {"start": 100}]
    assert page.evaluate("outcome(client.session('total', 'till', {adopt: true}))") == "stream_busy"
    uid = page.evaluate("session.uid")
    load(page, proxy)
    eventually(lambda: not page.evaluate("client.streams({search: 'till'})")[0]["attached"])
    page.evaluate("start('till', {adopt: true, options: {start: 7}})")
    assert page.evaluate("send([3])") == [106]
    proxy.cut()
    assert page.evaluate("send([4])") == [110]
    assert page.evaluate("[session.adopted, session.options, session.uid]") == [True, {"start": 100}, uid]
    page.evaluate("session.close()")


def test_a_session_outlives_an_idle_connection_and_is_detached_for_another(page, proxy_to, serve, server):
    load(page, proxy_to(serve(*server.args, "--idle-seconds=0.2")))
    page.evaluate("start('quiet').then(() => send([1, 2]))")
    eventually(lambda: page.evaluate("session.state") == "idle")
    assert page.evaluate("send([3])") == [6]
    page.evaluate("send([4]) && session.detach()")
    page.evaluate("start('quiet', {adopt: true})")
    assert page.evaluate("Promise.all([session.missingFrom, send([5])])") == [None, [15]]


def test_a_viewer_gets_outcomes_and_counts_what_it_misses(page, proxy, server):
    assert page.evaluate("outcome(client.watch('total', 'nobody'))") == "unknown_stream"
    with (
        streamproc.connect(server.url) as other,
        other.session("total", "seen", options={"start": 1}) as sent,
    ):
        page.evaluate("""async () => {
          Object.assign(window, {partials: [], seen: []});
          const settings = {frames: true, onPartial: ({seq, data}) => partials.push([seq, data])};
          window.viewer = await client.watch("total", "seen", settings);
          window.ended = (async () => {
            for await (const {seq, frame, result, error, skipped} of viewer) {
              seen.push([seq, frame, error?.code ?? result, skipped]);
            }
          })();
        }""")
        sent.submit({"count": 2}).result()
        with pytest.raises(streamproc.BadFrame):
            sent.submit("bad").result()
        eventually(lambda: page.evaluate("seen.length") == 2)
        proxy.refusing = True
        proxy.cut()
        eventually(lambda: page.evaluate("viewer.state") == "reconnecting")
        assert list(sent.map([1, 1])) == [2, 3]
        proxy.refusing = False
        eventually(lambda: page.evaluate("viewer.state") == "open")
        sent.submit(5).result()
    assert page.evaluate("ended.then(() => seen)") == [
        [0, {"count": 2}, "counted", 0],
        [1, "bad", "bad_frame", 0],
        [4, 5, 8, 2],
    ]
    facts = "[partials, viewer.options, viewer.skipped, viewer.final]"
    assert page.evaluate(facts) == [[[0, 0], [0, 1]], {"start": 1}, 2, {"total": 8}]


def test_a_viewer_that_does_not_read_keeps_only_the_newest(page, proxy, server):
    with streamproc.connect(server.url) as other, other.session("total", "flood") as sent:
        page.evaluate("client.watch('total', 'flood', {frames: true}).then((each) => (viewer = each, 0))")
        for _ in range(70):
            sent.submit({"echo": bytes(190_000)}).result()
    eventually(lambda: page.evaluate("viewer.state") == "closed")
    seqs = page.evaluate("Array.fromAsync(viewer, ({seq}) => seq)")
    assert 0 < len(seqs) <= 16 * 2**20 // 380_000
    assert page.evaluate("viewer.skipped") == seqs[-1] + 1 - len(seqs)
