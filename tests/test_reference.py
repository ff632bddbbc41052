"""The reference page and the site's menu leave nothing out."""

import re

import dz
from tests.support import ROOT


def test_the_reference_has_every_public_name_once():
    listed = re.findall(r"^::: dz\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(dz.__all__)


def test_the_sites_menu_has_every_page():
    in_menu = set(re.findall(r"\w+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE))
    assert in_menu - {"index.md"} == {page.name for page in ROOT.glob("docs/*.md")}
