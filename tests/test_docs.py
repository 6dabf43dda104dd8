import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from restore_cli.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_command_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_commands.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["page"](), "run python docs/make_commands.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text, commands = page.read_text("utf-8"), typer.main.get_command(app).commands
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    for line in re.findall(r"^restore ([a-ln-z][^|\n]*)", text.replace("\\\n", " "), re.M):
        name, *words = shlex.split(line, comments=True)
        known = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, line


def test_the_check_of_published_models():
    script = [sys.executable, ROOT / "benchmarks" / "published.py", "derain"]
    ran = subprocess.run(script, capture_output=True, text=True)
    assert re.search(r"derain/lite \| \+\d", ran.stdout), ran.stderr
    assert "derain/restormer | failed: Cannot download" in ran.stdout
    assert ran.returncode == 1
