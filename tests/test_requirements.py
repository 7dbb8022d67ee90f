"""No release that is known to break Vestige passes its requirements."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from vestige.suites.grading.clients.address import Address
from vestige.suites.grading.clients.completions import Session

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
BROKEN = {
    "nltk": "3.9",  # rouge_score does not import
    "peft": "0.18.1",  # transformers loads no adapter with it
    "typer": "0.16.0",  # with today's click, a missing argument is passed as None
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_release_is_ruled_out(name):
    (requirement,) = (found for found in map(Requirement, PROJECT["dependencies"]) if found.name == name)
    assert BROKEN[name] not in requirement.specifier


def test_the_key_is_among_the_only_headers_that_an_early_openai_sends():
    with Session(Address.of("http://127.0.0.1/v1", "made-up"), "m", 0, 1.0, set()).client as client:
        assert client.default_headers["Authorization"] == "Bearer made-up"
