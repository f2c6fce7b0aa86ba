"""The command lines, variables and files of settings in the last release's docs still work."""

import os
import socket

import pytest

from tests.compat import surface
from tests.compat.release import FLAGS
from tests.servers import cli

ECHO = "echo=tests.compat.echo:Echo"
#: The others take any text. They are tried below, or configure the server of test_routes.py.
CHECKED = [flag for flag, takes in FLAGS["serve"].items() if takes[:1] in ("", "{") or takes in ("N", "PORT")]


def variable(flag):
    return "STREAMPROC_" + key(flag).upper()


def key(flag):
    return flag.removeprefix("--").replace("-", "_")


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_there_and_takes_what_it_took(command):
    assert command in surface.commands()
    now = surface.flags(command)
    assert FLAGS[command].keys() - now.keys() == set()
    for flag, took in FLAGS[command].items():
        assert bool(now[flag]) == bool(took), flag
        if took.startswith("{"):
            assert set(took.strip("{}").split(",")) <= set(now[flag].strip("{}").split(",")), flag


@pytest.mark.parametrize("flag", CHECKED)
def test_a_flag_of_serve_is_also_a_variable_and_a_key(flag, monkeypatch, tmp_path):
    (tmp_path / "s.toml").write_text(f"{key(flag)} = 'nonsense'")
    status, said = surface.run("serve", "--config", str(tmp_path / "s.toml"))
    assert status == 1 and key(flag) in said and "nonsense" in said
    monkeypatch.setenv(variable(flag), "nonsense")
    status, said = surface.run("serve")
    assert status == 1 and variable(flag) in said and "nonsense" in said


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CERT": "no-such.pem"}, "no-such.pem"),
        ({"KEY": "alone.pem"}, "--cert"),
        ({"CONFIG": "no-such.toml"}, "no-such.toml"),
        # Refused before any cluster is looked for.
        ({"RAY": "127.0.0.1:1", "DEVICE": "cuda:77"}, "Ray picks each worker's GPU"),
    ],
)
def test_the_variables_that_take_any_text_are_read(variables, words):
    done = cli(
        "serve", ECHO, "--port=0", env=os.environ | {f"STREAMPROC_{k}": v for k, v in variables.items()}
    )
    assert done.returncode == 1 and words in done.stderr


def test_a_client_command_reads_its_certificate_from_the_environment(monkeypatch):
    monkeypatch.setenv("STREAMPROC_CA_CERT", "no-such.pem")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        status, said = surface.run("status", f"--server=wss://127.0.0.1:{unused.getsockname()[1]}")
    assert status == 1 and "no-such.pem" in said
