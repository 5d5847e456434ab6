"""The manual's relative links lead to files, and to headings in them."""

from pathlib import Path

import pytest

import manual


def leads_somewhere(link: str, source: Path) -> bool:
    file, _, anchor = link.partition("#")
    target = source.parent / file if file else source
    return target.exists() and (not anchor or anchor in manual.read(target).anchors)


@pytest.mark.parametrize(
    "path",
    [*manual.PAGES, manual.ROOT / "CHANGELOG.md", manual.ROOT / "CONTRIBUTING.md"],
    ids=lambda path: path.name,
)
def test_links_resolve(path: Path) -> None:
    relative = [link for link in manual.read(path).links if "://" not in link]
    assert [link for link in relative if not leads_somewhere(link, path)] == []


def test_the_readme_links_every_page() -> None:
    readme, *pages = manual.PAGES
    linked = {manual.ROOT / link.partition("#")[0] for link in manual.read(readme).links}
    assert set(pages) - linked == set()
