"""Parse a report's HTML into the text, table rows and SVG paths of each section."""

import re
from collections import defaultdict
from html.parser import HTMLParser

import pytest

TUNED_SECTIONS = [
    *("verdict", "equity", "periods", "checks", "folds", "surface", "convergence", "costs", "ambiguous"),
    *("audit", "trades", "repeat"),
]
RUN_SECTIONS = ["summary", "equity", "price", "metrics", "costs", "ambiguous", "audit", "trades", "repeat"]


class Page(HTMLParser):
    """A parsed report. `text` and `rows` are keyed by section id, and `paths` by (section id, CSS class)."""

    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.code, self._section, self._cell, self._tag = html, set(), "", "", None, ""
        self.text, self.rows, self.paths = defaultdict(str), defaultdict(list), defaultdict(list)
        self.feed(html.replace("\N{MINUS SIGN}", "-"))

    @classmethod
    def create_from_result(cls, result, directory, **options):
        result.report(directory / "report.html", **options)
        return cls((directory / "report.html").read_text(encoding="utf-8"))

    @property
    def sections(self):
        return [name for name in self.text if name]

    def get_row(self, section, name):
        return next(row[1:] for row in self.rows[section] if row[0] == name)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._tag, attributes = tag, dict(attributes)
        if tag == "section":
            self._section = attributes["id"]
        if tag in ("tr", "dt"):
            self.rows[self._section].append([])
        if tag in ("th", "td", "dt", "dd"):
            self._cell = self.rows[self._section][-1]
            self._cell.append("")
        if tag == "path":
            self.paths[self._section, attributes.get("class")].append(attributes["d"])

    def handle_endtag(self, tag):
        self._tag = ""
        if tag in ("th", "td", "dt", "dd", "tbody"):
            self._cell = None

    def handle_data(self, data):
        self.text[self._section] += data
        self.code += data * (self._tag == "pre")
        if self._cell is not None:
            self._cell[-1] += data.strip()


def parse_approx(text):
    """Return a `pytest.approx` of the first number in `text`, with the tolerance of its rounding."""
    digits, decimals, percent = re.search(r"(-?\d[\d,]*(?:\.(\d+))?)(%?)", text).groups("")
    unit = 0.01 if percent else 1.0
    return pytest.approx(float(digits.replace(",", "")) * unit, abs=0.5001 * unit * 10 ** -len(decimals))


def parse_points(path):
    return [(int(x), int(y)) for x, y in re.findall(r"(-?\d+) (-?\d+)", path)]
