"""streamproc.js with several URLs. Two proxies to one server stand for gateways that share a store."""

import pytest

import streamproc
from tests.console.handlers import TOTAL
from tests.console.test_client import SETUP
from tests.servers import eventually


@pytest.fixture
def page(browser, server):
    """Unlike the console's own page, this one may reach other origins."""
    page = browser.new_page()
    page.goto(f"{server.http}/healthz")
    page.evaluate(SETUP)
    yield page
    page.close()


def use(page, *urls):
    page.evaluate("(urls) => void (client = connect(urls))", urls)


@pytest.fixture
def gateways(page, proxy_to, server):
    """The one with the page's session, and the other."""
    proxies = [proxy_to(server), proxy_to(server)]
    use(page, *(proxy.url for proxy in proxies))
    page.evaluate("start(`moving-${Math.random()}`).then(() => send([1]))")
    yield sorted(proxies, key=lambda proxy: -proxy.dials)
    page.evaluate("session.abort()")


def test_new_streams_take_turns_and_are_listed_once(page, gateways):
    page.evaluate("""async () => {
      for (const id of ["turn-c", "turn-a", "turn-b"]) await client.session("total", id);
    }""")
    assert [proxy.dials for proxy in gateways] == [2, 2]
    gateways[0].refusing = True
    listed = page.evaluate("client.streams({handler: 'total', search: 'TURN-'})")
    assert [stream["id"] for stream in listed] == ["turn-a", "turn-b", "turn-c"]
    assert page.evaluate("client.status()")["healthy"]
    gateways[1].refusing = True
    assert (
        page.evaluate("Promise.all([client.streams(), client.status()].map(outcome))") == ["unavailable"] * 2
    )


def test_a_session_moves_on_from_a_dead_gateway(page, gateways):
    home, other = gateways
    home.refusing = True
    home.cut()
    assert page.evaluate("send([2, 3])") == [3, 6]
    assert other.dials == 1


def test_a_session_moves_on_from_a_frozen_gateway(page, gateways):
    home, other = gateways
    home.ignoring = 100
    home.silence()
    assert page.evaluate("send([2, 3])") == [3, 6]
    assert other.dials == 1


def test_one_address_is_dialled_again_if_a_frozen_gateway_is_behind_it(page, proxy_to, server):
    balancer = proxy_to(server)
    balancer.ignoring = 1
    use(page, balancer.url)
    assert page.evaluate("start('balanced').then(() => session.close())") == {"total": 0}
    assert balancer.dials >= 2


@pytest.mark.slow
def test_without_a_shared_store_only_the_home_is_believed(page, proxy_to, server, serve):
    proxies = [proxy_to(server), proxy_to(serve(TOTAL, "--allow-origin", "*"))]
    urls = [proxy.url for proxy in proxies]
    use(page, *urls)

    # Both SDKs put a stream that may be adopted in the same place, and a viewer finds it anywhere.
    with streamproc.connect(urls) as python:
        for name in ("a", "d", "é"):
            with python.session("total", name, adopt=True):
                adopt = "(id) => outcome(client.session('total', id, {adopt: true}))"
                assert page.evaluate(adopt, name) == "stream_busy"
    with streamproc.connect(server.url) as python:
        for name in ("a", "d"):
            with python.session("total", name):
                page.evaluate("(id) => client.watch('total', id).then((viewer) => viewer.close())", name)

    before = [proxy.dials for proxy in proxies]
    page.evaluate("start('strict').then(() => send([5])).then(() => void (window.strict = session))")
    home, other = proxies if proxies[0].dials > before[0] else proxies[::-1]
    other.refusing = True
    page.evaluate("start('lenient', {onLost: 'reopen'}).then(() => send([5]))")
    other.refusing, home.refusing = False, True
    home.cut()
    # Both, since a frame that is sent before its own session sees the cut would be dropped.
    eventually(lambda: page.evaluate("states").count("reconnecting") >= 2)
    assert page.evaluate("send([1])") == [1]
    home.refusing = False
    assert page.evaluate("strict.submit(1)") == 6
