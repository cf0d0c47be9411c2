"""The code and commands in the manual, the help texts and the examples run as written."""

import json
import math
import re
import runpy
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import backtest
import jaxbo
from backtest.cli import main
from benchmarks.__main__ import NAMES
from tests.support import manual

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)


@pytest.fixture
def price_directory(tmp_path, monkeypatch, bybit):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jaxbo, "enable_cache", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that monkeypatch restores it.
    backtest.synthetic_bars(edge=0.17).to_csv("btc.csv")
    backtest.synthetic_bars(seed=1).to_csv("eth.csv")


def run_commands(script):
    for program, *words in manual.parse_commands(script):
        if program == "backtest":
            result = CliRunner().invoke(main, words, catch_exceptions=False)
            assert result.exit_code == 0, result.output


def run_page(page):
    """Run a page's blocks. One whose first line is a file name in a comment is saved as that file."""
    names = {}
    for language, text in manual.list_code_blocks(page):
        if file_match := re.match(r"# (\w+\.py)\n", text):
            Path(file_match[1]).write_text(text, encoding="utf-8")
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh":
            run_commands(text)
    run_commands(
        "\n".join(span for span in manual.list_code_spans(page) if re.match(r"backtest \w+ btc\.csv", span))
    )


@pytest.mark.usefixtures("price_directory")
def test_readme_blocks_are_short_and_write_reports(monkeypatch):
    monkeypatch.setattr("jaxbo.runtime.compilation.IMPORT_TIME", math.inf)  # Export programs, as users do.
    run_page(README)
    assert "<html" in Path("report.html").read_text(encoding="utf-8")
    assert list(Path("backtest-results").glob("*/report.html"))
    assert all(len(text.splitlines()) < 20 for _, text in manual.list_code_blocks(README))


@pytest.mark.slow
@pytest.mark.usefixtures("price_directory")
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if manual.list_code_blocks(page)], ids=lambda x: x.name
)
def test_page_blocks_run_in_order(page):
    run_page(page)


@pytest.mark.slow
@pytest.mark.usefixtures("price_directory")
@pytest.mark.parametrize("command", [main, *main.commands.values()], ids=lambda x: x.name)
def test_help_examples_run(command):
    blocks = manual.list_code_blocks(ROOT / "docs/command-line.md")
    Path("my_file.py").write_text(next(text for _, text in blocks if text.startswith("# my_file.py")))
    help_text = CliRunner().invoke(command, ["--help"]).stdout
    examples = re.findall(r"^ +(backtest .*)", help_text.split("\nOptions:")[0], re.M)
    assert examples
    run_commands("\n".join(examples))


@pytest.mark.slow
@pytest.mark.usefixtures("price_directory")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda x: x.name)
def test_example_script_prints_result(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def check_command(program, *words):
    """Check the names in an install, test or benchmark command, which cannot run inside a test."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    arguments = [word for word in words if not word.startswith("-")]
    if program == "backtest":
        if arguments:
            main.commands[words[0]].make_context(words[0], list(words[1:]))
    elif program == "pip":
        for extras in re.findall(r"\.\[(.*)\]", " ".join(arguments)):
            assert set(extras.split(",")) <= set(project["optional-dependencies"])
    elif program.startswith("python"):
        assert (
            arguments[0] in ("venv", "benchmarks")
            or (ROOT / arguments[0]).is_file()
            or "/" not in arguments[0]
        )
        assert arguments[0] != "benchmarks" or set(arguments[1:]) <= set(NAMES)
    else:
        assert (ROOT / program).is_file() or shutil.which(program, path=sysconfig.get_path("scripts")), (
            program
        )
        assert all((ROOT / word).exists() for word in arguments if word.startswith("tests/"))


@parametrize_pages
def test_code_blocks_have_supported_language_and_valid_content(page):
    for language, text in manual.list_code_blocks(page):
        assert language in ("python", "sh", "json", "text"), f"a block in {language!r}: {text[:60]}"
        if language == "json":
            json.loads(text)
        for words in manual.parse_commands(text) if language == "sh" else ():
            check_command(*words)


@parametrize_pages
def test_commands_and_flags_in_prose_exist(page):
    flags = {
        x for command in main.commands.values() for p in command.params for x in (*p.opts, *p.secondary_opts)
    }
    for span in manual.list_code_spans(page):
        if span.startswith(("backtest ", "--")):
            assert set(re.findall(r"(?<!\S)--[a-z-]+", span)) <= flags | {"--help", "--version"}, span
        if re.match(r"backtest [a-z]", span):
            assert span.split()[1] in main.commands
        elif span.startswith(("pip ", "python -m ", "pytest ")):
            check_command(*next(manual.parse_commands(span)))


@parametrize_pages
def test_doc_link_targets_exist(page):
    for link in manual.list_links(page):
        if not link.startswith(("http:", "https:")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in manual.list_anchors(target), link


def test_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link.partition("#")[0] for link in manual.list_links(README)}


def test_parse_commands_follows_shell_syntax():
    script = "A=1 .venv/bin/backtest run \\\n  'a b' > out.json && pip install '.[dev]'  # Why.\nexport B=2"
    assert list(manual.parse_commands(script)) == [["backtest", "run", "a b"], ["pip", "install", ".[dev]"]]
