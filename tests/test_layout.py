import re
from pathlib import Path

import pytest

ALLOWED = {
    "activations": set(),
    "probes": set(),
    "suites": {"activations"},
    "unlearning": {"activations", "suites"},
    "analyses": {"activations", "probes", "suites", "unlearning"},
}


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_run_one_way(package):
    source = "\n".join(p.read_text(encoding="utf-8") for p in (Path(__file__).parents[1] / package).rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) vestige\.?(\w*)", source, re.MULTILINE))
    assert imported - ALLOWED[package] == {package}
