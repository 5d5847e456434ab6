"""Reads README.md and docs/*.md: their fenced blocks, headings and links."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass
class Block:
    name: str  # "page", or "page/anchor" below a subheading; a language's second there gets "-2"
    language: str
    path: Path
    line: int  # of its first line of text
    text: str = ""


@dataclass
class Page:
    blocks: list[Block] = field(default_factory=list)
    anchors: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)


def anchor_of(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def numbered(name: str, count: int) -> str:
    return name if count == 1 else f"{name}-{count}"


def read(path: Path) -> Page:
    page, section, prose = Page(), path.stem, ""
    seen: Counter[tuple[str, str]] = Counter()
    block: Block | None = None
    for number, line in enumerate(path.read_text().splitlines(keepends=True), start=1):
        if fence := re.fullmatch(r"(?:```+|~~~+)\s*(.*)", line.strip()):
            if block is None:
                seen[section, fence[1]] += 1
                block = Block(
                    numbered(section, seen[section, fence[1]]), fence[1], path, number + 1
                )
                page.blocks.append(block)
            else:
                block = None
        elif block is not None:
            block.text += line
        else:
            prose += line
            if heading := re.fullmatch(r"(#+) (.*)", line.rstrip()):
                page.anchors.append(anchor_of(heading[2]))
                if heading[1] != "#":
                    section = f"{path.stem}/{page.anchors[-1]}"
    assert block is None, f"{path} has a fence that is never closed"
    assert "\n\n    " not in prose, (
        f"{path} has an indented block, which would not be run; fence it"
    )
    page.links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose))
    return page
