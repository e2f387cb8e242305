"""Each file in examples/ runs against a real cluster."""

import runpy
import sys

import pytest

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
PRINTS = {
    "openai_chat.py": ["Paris", "City(name='Lisbon'"],
    "anthropic_messages.py": ["Paris", " tokens"],
    "client_tools.py": ["get_weather {", "sunny"],
}


# These need servers of their own, and run in the tests of their features.
ELSEWHERE = {"ask_folder.py", "policy_gradient.py"}


@pytest.mark.parametrize(
    "path",
    sorted(path for path in EXAMPLES.glob("*.py") if path.name not in ELSEWHERE),
    ids=lambda path: path.name,
)
def test_an_example_runs(cluster, monkeypatch, capsys, path):
    address = cluster.socket if path.name.startswith("client") else cluster.url
    monkeypatch.setattr(sys, "argv", [path.name, address])
    runpy.run_path(str(path))["client"].close()
    printed = capsys.readouterr().out
    assert [text for text in PRINTS[path.name] if text not in printed] == [], printed
