"""The code blocks of a Markdown page, and the commands in them."""

import re
import shlex
from itertools import groupby

from markdown_it import MarkdownIt


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_code_blocks(page):
    """Return (language, text) pairs, including indented blocks and those in lists and quotations."""
    return [
        (token.info.strip(), token.content)
        for token in _parse_tokens(page)
        if token.type in ("fence", "code_block")
    ]


def _find_inline_tokens(page, *types):
    return [child for token in _parse_tokens(page) for child in token.children or () if child.type in types]


def list_code_spans(page):
    return [token.content for token in _find_inline_tokens(page, "code_inline")]


def list_links(page):
    return [
        token.attrs.get("href") or token.attrs["src"]
        for token in _find_inline_tokens(page, "link_open", "image")
    ]


def list_anchors(page):
    tokens = _parse_tokens(page)
    headings = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_commands(script):
    """Yield each command's words, without leading variables, a redirection or the `.venv/bin/` prefix."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="&;|>")
        lexer.whitespace_split = True
        for is_separator, group in groupby(lexer, lambda word: word in ("&&", "&", ";", "|")):
            words = list(group)
            while words and re.fullmatch(r"export|[A-Z_]+=.*", words[0]):
                words.pop(0)
            if words and not is_separator:
                yield [
                    words[0].removeprefix(".venv/bin/"),
                    *words[1 : words.index(">") if ">" in words else None],
                ]
