"""The source stays in folders that can be taken in at a glance, and the manual stays short."""

import re
import tomllib

from installing import ROOT

import vestige as vg

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "docs").rglob("*.rst")]


def test_no_source_folder_holds_more_than_twenty_files_and_each_is_installed():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    packages = set()
    for name, top in setup["package-dir"].items():
        for folder in (path.parent for path in (ROOT / top).rglob("__init__.py")):
            assert sum(path.is_file() for path in folder.iterdir()) <= 20, folder
            packages.add(".".join([name, *folder.relative_to(ROOT / top).parts]))
    assert packages == set(setup["packages"])


def test_the_manual_has_at_most_twenty_thousand_words():
    assert 0 < sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 20_000


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"auto\w+:: (?:vestige\.)?(\w+)", (ROOT / "docs/reference/api.rst").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(vg.__all__)


def test_the_readme_s_links_have_their_targets():
    """It is no page of the site."""
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []
