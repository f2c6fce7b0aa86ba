"""Runs the code of the README and the tutorial as a reader would, block by block."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.servers import ROOT

BLOCK = re.compile(r"(?P<before>[^`]*(?:`[^`\n]+`[^`]*)*)```(?P<kind>\w*)\n(?P<code>.*?)```", re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_code_prints_what_the_page_shows(page, serve, tmp_path):
    url, output, compared = "", None, 0
    for block in BLOCK.finditer((ROOT / page).read_text()):
        kind, code = block["kind"], block["code"]
        if kind == "python" and (name := re.search(r"[Ss]ave this as\s`(\S+)`", block["before"])):
            (tmp_path / name[1]).write_text(code)
        elif kind == "python":
            program = [sys.executable, "-B", "-c", code.replace("ws://127.0.0.1:8765", url)]
            output = subprocess.check_output(program, cwd=tmp_path, text=True)
        elif kind == "sh" and re.match(r"streamproc serve \w+=", code):
            url = serve(*shlex.split(code)[2:], cwd=tmp_path).url
        elif kind == "text":
            assert output == code
            compared += 1
    assert compared


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
