import pytest

from streamproc._server import console


def test_the_page_has_a_policy_that_allows_no_other_origin():
    response = console.file([""])
    assert response.headers["Content-Type"] == "text/html; charset=utf-8"
    rules = dict(rule.split(" ", 1) for rule in response.headers["Content-Security-Policy"].split("; "))
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    assert set(rules.values()) == {"'none'", "'self'", "blob:", "'script'"}


@pytest.mark.parametrize("name", ["", "__init__.py", "../pages.py", "nope.js", "main.js\0", "index.html"])
def test_only_the_static_files_are_served(name):
    assert console.file(["console", name]) is None
