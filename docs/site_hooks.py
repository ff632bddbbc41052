"""MkDocs hooks that make a site of pages which are written to be read in a checkout.

The README becomes the home page, and each example program becomes a page that shows its code.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    """Add the pages whose text lies outside docs/."""
    home = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    for program in sorted(ROOT.glob("examples/*.py")):
        listing = f"# `{program.name}`\n\n````python\n{program.read_text(encoding='utf-8')}````\n"
        address = f"examples/{program.stem}.md"
        files.append(File.generated(config, address, content=listing, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, **_):
    """Point links at those pages, and drop the mark that keeps a block of code out of the tests."""
    markdown = re.sub(r"\]\((?:\.\./)?examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
    markdown = markdown.replace("](../README.md", "](index.md")
    return markdown.replace("```python skip\n", "```python\n")
