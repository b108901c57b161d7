"""The manual's pages, and the examples in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        """The file that it is to be saved as, if its first line is a comment that names one."""
        named = re.match(r"# ([\w/]+\.(?:py|yaml))\b", self.text)
        return named and named[1]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]

    def save(self, folder):
        (folder / self.file).parent.mkdir(exist_ok=True)
        (folder / self.file).write_text(self.text, "utf-8")


def tokens(page):
    return MarkdownIt("js-default").parse((ROOT / page).read_text("utf-8"))


def examples(*pages, language=None):
    return [
        Example(page, token.map[0] + 1, token.info, token.content)
        for page in pages or PAGES
        for token in tokens(page)
        if token.type == "fence" and language in (None, token.info)
    ]
