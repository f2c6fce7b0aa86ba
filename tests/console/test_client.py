"""streamproc.js in a real browser, against a real server, behind a proxy with a path prefix."""

from itertools import accumulate

import pytest

import streamproc
from tests.servers import Server, eventually

TOTAL = "total=tests.console.handlers:Total"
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


@pytest.fixture(scope="module")
def server(browser):
    server = Server(TOTAL, "--max-message-bytes", 200_000)
    yield server
    server.kill()


def load(page, proxy):
    page.goto(proxy.url)
    page.evaluate(SETUP)
    return proxy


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
      ];
    }""")
    assert results == ["counted", [0, 1, 2], "cancelled", "deadline", ["too_large", 5]]


def test_refusals_have_their_codes(page, proxy, server):
    page.evaluate("start('taken')")
    codes = page.evaluate("""Promise.all([
      client.session("nope", "a"), client.session("total", "b", {options: {nope: 1}}),
      client.session("total", "taken"), client.session("total", ".."),
      connect("/elsewhere").session("total", "c"), (async () => session.submit(new Blob()))(),
    ].map(outcome))""")
    assert codes == ["unknown_handler", "bad_options", "stream_busy", "setup", "unavailable", "TypeError"]
    assert page.evaluate("session.abort(), outcome(session.closed)") == "cancelled"
    eventually(lambda: "taken" not in server.status()["workers"][0]["stream_ids"])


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
    page.evaluate("void (window.later = send([1]))")
    proxy.refusing = False
    assert page.evaluate("outcome(strict.closed)") == "session_lost"
    assert page.evaluate("later") == [1]
    assert page.evaluate("session.uid") != uid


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
