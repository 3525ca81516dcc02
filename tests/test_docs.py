import re
import shlex
from pathlib import Path

import click
import pytest

from rocmbuild.cli import main
from scripts.reference import commands as reference

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]


def test_the_reference_is_up_to_date():
    assert (TOP / "docs/reference.md").read_text() == reference.page(), "run scripts/make-docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_the_flags_shown(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for line in re.findall(r"(?m)^rocmbuild ([a-z]+ [^|\n\\]*)$", text):
        name, *words = shlex.split(line.partition(" -- ")[0], comments=True)
        command = main.get_command(click.Context(main), name)
        known = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line
