"""Reads a site file. No message repeats a value that may hold a password."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec

from streamproc import SetupError
from streamproc_tracking._runner.sources import may_be_live, read_start_time
from streamproc_tracking._runner.totals import DEFAULT_INTERVAL, read_interval

T = TypeVar("T")
_MAX_NAME = 200
#: The keys of a camera that are not options of the handler.
SOURCE_KEYS = ("source", "track", "mode", "start_time")


class CameraConfig(msgspec.Struct):
    source: str | int
    track: str | int | None = None
    mode: Literal["live", "lossless"] | None = None
    start_time: float | None = None
    #: The camera's other keys, merged over the defaults. The handler checks them.
    options: dict[str, Any] = {}


class ReceiverConfig(msgspec.Struct):
    file: str | None = None
    webhook: str | None = None
    mqtt: str | None = None
    backlog: Annotated[int, msgspec.Meta(ge=1)] | None = None
    backlog_mb: Annotated[float, msgspec.Meta(gt=0)] = 2000
    headers: dict[str, str] = {}
    topic: str = "streamproc"
    protocol: Literal["5", "3.1.1"] = "5"
    ca_cert: str | None = None


#: For each kind of receiver, its URL schemes and the keys that go with it.
_KINDS = {
    "file": ((), ()),
    "webhook": (("http", "https"), ("headers", "ca_cert")),
    "mqtt": (("mqtt", "mqtts"), ("topic", "protocol", "ca_cert")),
}


class SiteConfig(msgspec.Struct):
    server: str | None = None
    state: str = ""
    totals: str | None = None
    interval: str = DEFAULT_INTERVAL
    defaults: dict[str, Any] = {}
    #: `read_site` turns these tables into `CameraConfig` and `ReceiverConfig`.
    cameras: dict[str, Any] = {}
    receivers: dict[str, Any] = {}


def key_path(*keys: str) -> str:
    """A path of keys, written as in TOML."""
    bare = re.compile(r"[\w-]+", re.ASCII)
    return ".".join(key if bare.fullmatch(key) else json.dumps(key, ensure_ascii=False) for key in keys)


def read_site(path: Path) -> SiteConfig:
    import webencodings

    folder = path.parent
    try:
        table = tomllib.loads(webencodings.decode(path.read_bytes(), "utf-8", "strict")[0])
        site = _checked(table, SiteConfig)
        if not site.cameras:
            raise ValueError('there are no cameras; add [cameras.NAME] with source = "..."')
        site.cameras = {
            name: _camera(name, keys, site.defaults, folder) for name, keys in site.cameras.items()
        }
        site.receivers = {name: _receiver(name, keys, folder) for name, keys in site.receivers.items()}
        site.server = site.server and _expanded(site.server, "server")
        with _named("interval"):
            read_interval(site.interval)
        if "interval" in table and not site.totals:
            raise ValueError('interval: this has no meaning without totals = "FILE.csv"')
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8, which TOML must be saved as") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not TOML: {error}") from None
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    site.state = str(folder / (site.state or f"{path.stem}.sqlite"))
    site.totals = site.totals and str(folder / site.totals)
    site.receivers = site.receivers or {"output": ReceiverConfig(file="-")}
    return site


@contextlib.contextmanager
def _named(where: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise ValueError(f"{where}: {error}") from None


def _checked(table: Any, kind: type[T], *where: str) -> T:
    known = [each.name for each in msgspec.structs.fields(kind)]  # type: ignore[arg-type]
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            close = get_close_matches(key.lower(), known, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            raise ValueError(f"{key_path(*where, key)}: unknown key; {hint}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).replace("`", "").partition(" - at $.")
        reason = reason.replace("object", "table").replace(" | null", "")
        raise ValueError(f"{'.'.join(filter(None, [key_path(*where), key]))}: {reason}") from None


def _camera(name: str, keys: Any, defaults: dict[str, Any], folder: Path) -> CameraConfig:
    where = key_path("cameras", name)
    if not 0 < len(name) <= _MAX_NAME:
        raise ValueError(f"{where}: a camera's name has 1 to {_MAX_NAME} characters")
    if isinstance(keys, dict) and keys.keys() == {"places"}:
        raise ValueError(
            f"{where}.places: there is no such camera; use its name here, without a stream's suffix"
        )
    if not isinstance(keys, dict) or "source" not in keys:
        raise ValueError(f'{where}: a camera is a table [{where}] with source = "..."')
    options = defaults | keys
    _merge_places(options, where)
    own = {key: options.pop(key) for key in SOURCE_KEYS if key in options}
    if "start_time" in own:
        with _named(f"{where}.start_time"):
            own["start_time"] = read_start_time(str(own["start_time"]))
    camera = _checked(own | {"options": options}, CameraConfig, "cameras", name)
    camera.source = source = _expanded(str(camera.source), f"{where}.source")
    if not may_be_live(source):
        if not source or not os.path.exists(folder / source):
            # The source is not repeated, since it may be a URL with a password and no scheme.
            raise ValueError(
                f"{where}.source: this is neither a URL, such as rtsp://..., nor a file that exists"
            )
        camera.source = str(folder.absolute() / source)
    return camera


def _merge_places(options: dict[str, Any], where: str) -> None:
    """Move the `[[places]]` tables into `lines` and `zones`. A name's last entry wins.

    The console copies this form, since TOML lets it be pasted any number of times, unlike a plain table.
    """
    try:
        tables = msgspec.convert(options.pop("places", []), list[dict[str, list[Any]]])
    except msgspec.ValidationError:
        raise ValueError(f"{where}.places: write [[{where}.places]], then NAME = [[x, y], ...]") from None
    places = {name: points for table in tables for name, points in table.items()}
    for kind, is_line in ("lines", True), ("zones", False):
        # The handler says what is wrong with any other type.
        if places and isinstance(given := options.get(kind, {}), dict):
            kept = {name: points for name, points in given.items() if name not in places}
            options[kind] = kept | {name: each for name, each in places.items() if (len(each) < 3) == is_line}


def _receiver(name: str, keys: Any, folder: Path) -> ReceiverConfig:
    where, receiver = key_path("receivers", name), _checked(keys, ReceiverConfig, "receivers", name)
    if len(kinds := [kind for kind in _KINDS if kind in keys]) != 1:
        raise ValueError(f"{where}: give exactly one of {', '.join(_KINDS)}")
    schemes, others = _KINDS[kind := kinds[0]]
    for key in keys.keys() - {kind, "backlog", "backlog_mb", *others}:
        raise ValueError(f"{where}.{key}: this has no meaning with {kind}")
    address = _expanded(keys[kind], f"{where}.{kind}")
    if schemes:
        _check_url(address, schemes, f"{where}.{kind}")
    elif address != "-":
        address = str(folder / address)
    setattr(receiver, kind, address)
    for header, value in receiver.headers.items():
        receiver.headers[header] = value = _expanded(value, at := f"{where}.headers.{key_path(header)}")
        if not (re.fullmatch(r"[\w-]+", header, re.ASCII) and value.isprintable()):
            raise ValueError(f"{at}: this cannot be sent as an HTTP header")
    if not re.fullmatch(r"[^#+\x00-\x1f]+", receiver.topic):
        raise ValueError(f"{where}.topic: a topic cannot be empty, or hold #, + or control characters")
    if receiver.ca_cert:
        receiver.ca_cert = str(folder / receiver.ca_cert)
    return receiver


def _check_url(address: str, schemes: tuple[str, ...], where: str) -> None:
    try:
        url = urlsplit(address)
        if url.scheme in schemes and url.hostname and url.port != 0 and "@" not in url.fragment:
            return
    except ValueError:
        pass
    forms = " or ".join(f"{scheme}://" for scheme in schemes)
    raise ValueError(f"{where}: this is not a URL of {forms}; in a password, write / ? # as %2F %3F %23")


def _expanded(text: str, where: str) -> str:
    """The text with each ${NAME} taken from the environment, so that the file need hold no password."""
    try:
        return re.sub(r"\$\{(\w+)\}", lambda found: os.environ[found[1]], text)
    except KeyError as error:
        raise ValueError(f"{where}: the variable {error.args[0]} is not set") from None
