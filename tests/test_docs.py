"""Run the examples in the docs, and check that their link targets exist."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import car_core as car
from car_core.cli import COMMANDS
from car_core.harness_file import parse_harness_file

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.M | re.S)


def parametrize_pages(language):
    pages = [page for page in PAGES if extract_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_traces", tmp_path / "sample_traces")
    monkeypatch.chdir(tmp_path)


@parametrize_pages("python")
def test_python_examples_run(page, working_directory):
    namespace = {"__name__": "example"}
    for block in extract_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


@parametrize_pages("(?:console|sh|bash)")
def test_commands_exist_and_those_on_samples_run(page, working_directory, cli):
    for block in extract_code_blocks(page, "(?:console|sh|bash)"):
        for line in re.findall(r"^(?:\$ )?car-workbench (.*)", block.replace("\\\n", ""), re.M):
            words = shlex.split(line, comments=True)
            command = words[0] if words and words[0] in COMMANDS else "dashboard"
            help_text = cli(command, "--help").out
            assert all(
                word.partition("=")[0] in help_text for word in words if word.startswith("--")
            )
            is_offline = not re.search(r"--model|--harness|--regenerate|smollm2|\||>", line)
            if command != "dashboard" and words[1:2] and "sample_traces" in words[1] and is_offline:
                assert (result := cli(*words)).code in (0, 1), result.err


@parametrize_pages("toml")
def test_harness_examples_parse(page):
    for block in extract_code_blocks(page, "toml"):
        policy = "" if "[policy]" in block else '\n[policy]\nmodel = "ollama:any"'
        assert parse_harness_file(block + policy).policy


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", read_page(page)):
        assert (page.parent / target).exists(), target
    assert page.name == "README.md" or f"docs/{page.name}" in read_page(PAGES[0])


def test_every_public_name_imports():
    assert all(getattr(car, name) for name in car.__all__)
