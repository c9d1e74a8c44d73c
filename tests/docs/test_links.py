import re
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from support.manual import PAGES, ROOT, parse


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    inline = [child for token in parse(page.read_text()) for child in token.children or ()]
    targets = [urlsplit(x.attrGet("href") or x.attrGet("src")) for x in inline if x.type in ("link_open", "image")]
    return [((page.parent / x.path).resolve() if x.path else page, x.fragment) for x in targets if not x.scheme]


def anchors(page):
    tokens = parse(page.read_text())
    titles = [text.content for start, text in pairwise(tokens) if start.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) <= {readme, *(file for file, _ in links(readme))}
