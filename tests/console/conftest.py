import os
import shutil
from urllib.parse import urlsplit

import pytest

import streamproc
from tests.console.handlers import TOTAL
from tests.console.proxy import Proxy
from tests.servers import Server

FLAGS = [
    # These keep Chromium itself off the network.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-gpu",
    "--use-fake-device-for-media-stream",
]


# Not for the session: Playwright keeps an event loop running, and other tests start their own.
@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("no chromium on PATH or in $CHROMIUM")
    api = pytest.importorskip("playwright.sync_api")
    from tests.console import clips

    api.expect.set_options(timeout=60_000)
    folder = tmp_path_factory.mktemp("devices")
    devices = [
        f"--use-file-for-fake-video-capture={clips.write_square(folder / 'camera.y4m', 'rawvideo')}",
        f"--use-file-for-fake-audio-capture={clips.write_tone(folder / 'microphone.wav')}",
    ]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS + devices)


@pytest.fixture(scope="package")
def server(browser):
    handlers = ["tracking=tests.console.detector:Bright", "speech=tests.console.handlers:Tones", TOTAL]
    server = Server(*handlers, "--allow-origin", "*", "--max-message-bytes", 200_000)
    yield server
    server.kill()


@pytest.fixture
def client(server):
    with streamproc.connect(server.url) as client:
        yield client


@pytest.fixture
def page(browser):
    """Fails its test on an uncaught error, a dialog, a breach of the policy or a second origin."""
    permissions = ["camera", "microphone", "clipboard-read", "clipboard-write"]
    context = browser.new_context(permissions=permissions, has_touch=True)
    page, trouble, urls = context.new_page(), [], []
    page.on("pageerror", lambda error: trouble.append(error.stack or error.message))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Content Security Policy" in line.text and trouble.append(line.text))
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.on("websocket", lambda socket: urls.append(socket.url))
    yield page
    page.goto("about:blank")  # as a user leaves, so that the page can end its streams
    context.close()
    assert trouble == []
    assert len({urlsplit(url).netloc for url in urls}) == 1, urls


@pytest.fixture
def proxy_to():
    proxies = []

    def start(server):
        proxies.append(Proxy(server.port))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()
