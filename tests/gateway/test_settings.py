import argparse
import re

import pytest

import streamproc
from streamproc._cli import main, settings
from streamproc._cli.serve import add_arguments
from tests.gateway.handlers import ECHO
from tests.servers import ROOT


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Writes the file and sets the variables, and returns the start of a command line."""

    def make(toml="", **variables):
        (tmp_path / "s.toml").write_text(toml)
        for name, value in variables.items():
            monkeypatch.setenv(f"STREAMPROC_{name}", value)
        return ["serve", "--config", str(tmp_path / "s.toml")]

    return make


def resolve(argv):
    add_arguments(parser := argparse.ArgumentParser())
    return settings.parse(parser, argv[1:])


def test_a_flag_beats_the_environment_which_beats_the_file(sources):
    toml = 'port = 1\nworkers = 1\nmax-depth = 1\ndebug = true\nhandlers = ["a"]\nallow_host = ["a"]'
    argv = sources(toml, PORT="2", WORKERS="2", DEBUG="0", STATE_DIR="d", ALLOW_ORIGIN="x, y", HOST="")
    args = resolve([*argv, "--port", "8765", "--allow-host", "b"])
    assert (args.port, args.workers, args.max_depth, args.host) == (8765, 2, 1, "127.0.0.1")
    assert (args.debug, args.state_dir, args.handlers) == (False, "d", ["a"])
    assert (args.allow_host, args.allow_origin) == (["b"], ["x", "y"])


def test_handlers_are_replaced_whole_and_their_settings_add_up(sources):
    argv = sources("handlers = ['a']\nset.a.x = 1", HANDLERS="b,c", SET="b.x='[1, \"é\"]'")
    assert resolve(argv).handlers == ["b", "c"]
    args = resolve([*argv, "--set=d.x=3", "--", "d"])
    assert (args.handlers, args.set) == (["d"], ["a.x=1", 'b.x=[1, "é"]', "d.x=3"])


def test_placement_has_all_three_sources(sources):
    args = resolve(sources('device = ["cuda:0", "cuda:1"]\ngpus_per_worker = 0.5', RAY="auto"))
    assert (args.device, args.gpus_per_worker, args.ray) == ("cuda:0,cuda:1", 0.5, "auto")


def test_variables_of_others_are_left_alone(sources):
    argv = sources(PORT="tcp://192.0.2.1:8765", SERVICE_HOST="x", SERVICE_PORT="1", DATA="x", API_KEY="x")
    assert resolve(argv).port == 8765


def test_a_server_runs_from_the_file_and_settings_add_up(serve, tmp_path):
    toml = f'handlers = ["{ECHO}"]\n[set.echo]\ngreeting = "file"\nsizes = [1, 2]\nstep.max_size = 3'
    (tmp_path / "s.toml").write_text(toml)
    env = {
        "STREAMPROC_CONFIG": str(tmp_path / "s.toml"),
        "STREAMPROC_SET": "echo.greeting='a, b' echo.window=9",
    }
    server = serve("--set", "echo.step.max_size=5", env=env)
    with streamproc.connect(server.url) as client:
        assert client.call("echo", "settings") == {"greeting": "a, b", "sizes": [1, 2], "max_size": 5}


@pytest.mark.parametrize(
    ("toml", "variables", "words"),
    [
        ("prot = 1", {}, "s.toml: unknown key 'prot'; did you mean 'port'?"),
        ("statedir = 'a'", {}, "did you mean 'state_dir'?"),
        ("port = 1.5", {}, "port: expected int, got '1.5'"),
        ("port = true", {}, "port: expected int"),
        ("debug = 'perhaps'", {}, "debug: expected bool"),
        ("log_format = 'jsno'", {}, "did you mean 'json'?"),
        ("[port]\na = 1", {}, "got a table"),
        ("[speech]\nmodel = 'a'", {}, "[set.NAME]"),
        ("port =", {}, "is not TOML"),
        ("api_keys = ['secret']", {}, "set STREAMPROC_API_KEYS"),
        ("", {}, "name a handler"),
        ("", {"PROT": "1"}, "did you mean STREAMPROC_PORT?"),
        ("", {"APIKEYS": "secret"}, "did you mean STREAMPROC_API_KEYS?"),
        ("", {"WORKERS": "many"}, "STREAMPROC_WORKERS: expected number or auto"),
        ("handlers = ['speech']", {"API_KEYS": " , "}, "holds no key"),
        ("handlers = ['speech']", {"API_KEYS": "a,secret one"}, "key 2 of STREAMPROC_API_KEYS"),
        ("handlers = ['speech']", {"KEY": "secret"}, "API keys come from"),
        ("handlers = ['speech']", {"ALLOW_ORIGIN": "app.example"}, "such as https://"),
        ("handlers = ['speech']\n[set.speach]\nmodel = 'a'", {}, "did you mean 'speech'?"),
    ],
)
def test_a_mistake_gets_one_line(sources, capsys, monkeypatch, toml, variables, words):
    monkeypatch.setattr("streamproc._gateway.logs.configure", lambda *args, **kwargs: None)
    assert main(sources(toml, **variables)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and "secret" not in line


def test_the_manual_has_every_flag_and_its_file_is_valid(sources, capsys):
    manual = (ROOT / "docs/operations.md").read_text()
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert [flag for flag in re.findall(r"--[a-z-]+", usage) if not re.search(f"`{flag}[ `]", manual)] == []
    assert resolve(sources(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])).handlers
