"""The source stays in folders that can be taken in at a glance, and the manual's links lead somewhere."""

import re
import tomllib

from installing import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]


def test_no_source_folder_holds_more_than_twenty_files_and_each_is_installed():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    packages = set()
    for name, top in setup["package-dir"].items():
        for folder in (path.parent for path in (ROOT / top).rglob("__init__.py")):
            assert sum(path.is_file() for path in folder.iterdir()) <= 20, folder
            packages.add(".".join([name, *folder.relative_to(ROOT / top).parts]))
    assert packages == set(setup["packages"])


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_has_its_target():
    broken = []
    for page in PAGES:
        for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
