"""The docs agree with the code: generated pages, links, commands and the manual's length."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import click
import pytest

from rocmbuild.cli import main
from scripts import reference
from scripts.reference import checks
from tests.user import CHECKOUT

TASKS = ("first-build", "build", "serve", "deploy", "when-it-fails")
STATUS = CHECKOUT / "docs/status.md"
MANUAL = [CHECKOUT / "README.md", *(CHECKOUT / f"docs/{name}.md" for name in TASKS), STATUS]
FENCED = re.compile(r"(?ms)^ *```.*?^ *```")
SPAN = re.compile(r"`([^`]+)`")
PAGE_NAME = re.compile(r"\bdocs/[\w/-]+\.(?:md|svg)\b")


def tracked(*patterns):
    argv = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    names = subprocess.check_output(argv, cwd=CHECKOUT, text=True).splitlines()
    found = [CHECKOUT / name for name in names if (CHECKOUT / name).is_file()]
    assert found
    return found


def read(file):
    return file.read_text(encoding="utf-8", errors="replace")


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", FENCED.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    prose = SPAN.sub("", FENCED.sub("", read(page)))
    return [link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose) if not resolves(link)]


def command_named(name):
    return main.get_command(click.Context(main), name)


def wrong_commands(text):
    """Each `rocmbuild ...` in the text's code whose command or one of whose flags doesn't exist."""
    blocks = [
        block.replace("\\\n", " ") for block in FENCED.findall(text) if "```text" not in block
    ]
    spans = [" ".join(span.split()) for span in SPAN.findall(FENCED.sub("", text))]
    code = re.sub(r"(?m)(^| )# .*", "", "\n".join([*blocks, *spans]))
    calls = re.findall(r"(?m)(?:^ *|[$|&] |\(|scripts/|--run )rocmbuild ([a-z]+)([^|)\n]*)", code)

    def exists(name, rest):
        if not (command := command_named(name)):
            return False
        params = command.get_params(click.Context(command))
        known = {flag for param in params for flag in (*param.opts, *param.secondary_opts)}
        return set(re.findall(r" (--[\w-]+)", rest.partition(" -- ")[0])) <= known

    return [name + rest for name, rest in calls if not exists(name, rest)]


def pages_named_outside_comments(file):
    return PAGE_NAME.findall(re.sub(r"(?m)(^|  )\s*(#|//) .*", "", read(file)))


def test_the_generated_pages_are_current():
    pages = reference.pages()
    assert set(reference.FOLDER.iterdir()) == pages.keys()
    stale = [file.name for file, text in pages.items() if read(file) != text]
    assert not stale, "Run scripts/make-docs."


@pytest.mark.parametrize(
    "source",
    [
        'Check("brand-new", "ok", "Fine.")',
        'id, other = "brand-new", 1',
        'replace(check, id="brand-new")',
        'def program(id, names): ...\nmachine.program("brand-new", ())',
    ],
)
def test_a_check_with_no_description_stops_the_reference(source, tmp_path, monkeypatch):
    (tmp_path / "doctor").mkdir()
    for file in (checks.PACKAGE / "doctor").glob("*.py"):
        (tmp_path / "doctor" / file.name).symlink_to(file)
    (tmp_path / "doctor/new.py").write_text(source)
    monkeypatch.setattr(checks, "PACKAGE", tmp_path)
    with pytest.raises(ValueError, match=r"disagree on: brand-new$"):
        checks.tables()


def test_every_link_and_anchor_resolves():
    pages = tracked("*.md", ":!tests/data")
    assert [(str(page), link) for page in pages for link in broken_links(page)] == []


def test_a_missing_file_or_anchor_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# serve's `--x`\n```sh\n# no\n```\n[1](#serves---x) [2](a.md#no) [3](b.md)\n")
    assert broken_links(page) == ["a.md#no", "b.md"]


def test_the_readmes_two_first_commands_parse():
    lines = re.findall(r"(?m)^scripts/rocmbuild (.+)", FENCED.findall(read(MANUAL[0]))[0])
    typed = [shlex.split(line, comments=True) for line in lines]
    assert [words[0] for words in typed] == ["all", "serve"]
    for name, *words in typed:
        command_named(name).make_context(name, words)


def test_the_commands_in_the_docs_have_only_flags_that_exist():
    pages = tracked("README.md", "CONTRIBUTING.md", "docs/*.md")
    assert [(str(page), call) for page in pages for call in wrong_commands(read(page))] == []


def test_an_unknown_command_or_flag_is_found_in_a_block_and_in_a_sentence():
    text = (
        "```sh\nrocmbuild serve x -- --theirs  # --remark\nscripts/rocmbuild all \\\n--ach x\n```\n"
        "Run `rocmbuild\nuse --nope`, `rocmbuild all --no-rust` or `rocmbuild bild`."
    )
    assert wrong_commands(text) == ["all  --ach x", "use --nope", "bild"]


def test_the_architecture_page_lists_the_layers_that_the_linter_enforces():
    table = read(CHECKOUT / "docs/dev/architecture.md").partition("| In `src/rocmbuild`")[2]
    rows = re.findall(r"(?m)^\| (`.+?`) \|", table.partition("\n\n")[0])
    contract = tomllib.loads(read(CHECKOUT / "pyproject.toml"))["tool"]["importlinter"]["contracts"]
    layers = [layer.split(" | ") for layer in contract[0]["layers"] if layer != "__main__"]
    assert [SPAN.findall(row) for row in rows] == layers


def test_the_manual_stays_short():
    assert sum(len(read(page).split()) for page in MANUAL) <= 8000
    assert len(read(STATUS).split()) <= 1000


def test_no_message_cites_a_page_that_an_installed_copy_lacks(tmp_path):
    shipped = tracked("src", "build")
    assert [
        (str(file), cited) for file in shipped if (cited := pages_named_outside_comments(file))
    ] == []
    sample = tmp_path / "a.py"
    sample.write_text('# docs/a.md\nx = 1  # docs/b.md\nfix = "See docs/dev/c.md."\n')
    assert pages_named_outside_comments(sample) == ["docs/dev/c.md"]


def test_each_page_that_a_comment_or_a_script_names_exists():
    sources = tracked(":!*.md", ":!tests/data", f":!tests/{Path(__file__).name}")
    named = {(str(file), name) for file in sources for name in PAGE_NAME.findall(read(file))}
    assert [(file, name) for file, name in sorted(named) if not (CHECKOUT / name).exists()] == []
