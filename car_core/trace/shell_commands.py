"""Recognize the shell commands that only read. Any construct that is not listed is a write."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from car_core.trace.messages import parse_arguments

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_SHELL_TOOL = re.compile(
    r"((run|exec|execute|local)_)?(bash|shell|terminal)(_command|_cmd)?|(run|exec|execute)_command"
)
_MAX_COMMAND_LENGTH = 10_000
_READ_PROGRAMS = frozenset(
    {"basename", "cat", "cmp", "cut", "df", "diff", "dirname", "du", "echo", "egrep", "false"}
    | {"fgrep", "grep", "head", "id", "jq", "ls", "md5sum", "nl", "od", "pwd", "readlink"}
    | {"realpath", "sha256sum", "stat", "tac", "tail", "tr", "true", "uname", "wc", "which"}
)
_WRITE_OPTIONS = {
    "find": re.compile(r"-(delete|exec|ok|fprint|fls)"),
    "git": re.compile(r"--(ou|op|ext|textconv)|-\w*O"),
    "rg": re.compile(r"--(pre|hostname-bin)"),
    "sort": re.compile(r"--(o|com)|-\w*o"),
    "tree": re.compile(r"-\w*[oR]"),
}
"""Programs that only read unless an argument starts with one of these options."""
_GIT_READ_COMMANDS = frozenset(
    {"blame", "diff", "grep", "log", "ls-files", "rev-parse", "show", "status"}
)
_SED_PRINT_SCRIPT = re.compile(r"((\d+|\$|/[^/\\\[]*/)(,(\+?\d+|\$|/[^/\\\[]*/))?p;? ?)+")
_STRUCTURE_NODES = frozenset({"program", "list", "pipeline", "redirected_statement", "comment"})
_LITERAL_NODES = frozenset(
    {"command_name", "concatenation", "number", "raw_string", "string", "string_content", "word"}
)
_HARMLESS_REDIRECT = re.compile(r"(\d?>>?|&>) *(/dev/null|&\d)|< *[\w./-]+")


class ShellCommand(NamedTuple):
    is_read_only: bool = False
    directory: str | None = None
    """The absolute path of a leading `cd`, which a persistent shell keeps for later commands."""


def analyze_shell_call(tool_name: str, raw_arguments: str) -> ShellCommand:
    """Analyze the command of a call. A call of any other tool than a shell is not read-only."""
    if not _SHELL_TOOL.fullmatch(tool_name.lower()):
        return ShellCommand()
    arguments = parse_arguments(raw_arguments) or {}
    if arguments.get("is_input") in (True, "true"):
        return ShellCommand()
    match arguments.get("command", arguments.get("cmd")):
        case str(script) | ["bash" | "sh" | "zsh", "-c" | "-lc", str(script)]:
            return analyze_shell_script(script)
        case list(words):
            return analyze_shell_script(shlex.join(map(str, words)))
    return ShellCommand()


@lru_cache(maxsize=4096)
def analyze_shell_script(script: str) -> ShellCommand:
    from tree_sitter import Parser

    # The grammar and bash can disagree about a line continuation or a control character.
    if len(script) > _MAX_COMMAND_LENGTH or re.search(r"\\\n|[^\S \t\n]", script):
        return ShellCommand()
    root = Parser(_load_language()).parse(script.encode(errors="replace")).root_node
    commands = list(_iterate_commands(root))
    if root.has_error or not commands:
        return ShellCommand()
    directory = None
    match commands[0]:
        case ["cd", path] if re.match(r"\s*cd [^|&;\n]+(&&|;|\n|$)", script) and path[:1] == "/":
            directory, commands = posixpath.normpath(path), commands[1:]
    return ShellCommand(all(map(_is_read_command, commands)), directory)


@cache
def _load_language() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _iterate_commands(root: Node) -> Iterator[list[str]]:
    """Yield the words of each simple command, and an empty list for any unlisted construct."""
    pending_nodes = [root]
    while pending_nodes:
        node = pending_nodes.pop()
        if node.type in _STRUCTURE_NODES:
            pending_nodes += reversed(node.named_children)
        elif node.type == "command" and all(map(_is_literal, node.named_children)):
            try:
                yield shlex.split(_get_text(node))
            except ValueError:
                yield []
        elif not (node.type == "file_redirect" and _HARMLESS_REDIRECT.fullmatch(_get_text(node))):
            yield []


def _is_literal(node: Node) -> bool:
    """False for an expansion, whose value could be any option."""
    if node.type == "word" and _get_text(node).startswith("{"):
        return False
    return node.type in _LITERAL_NODES and all(map(_is_literal, node.named_children))


def _get_text(node: Node) -> str:
    return (node.text or b"").decode()


def _is_read_command(words: Sequence[str]) -> bool:
    match words:
        case ["sed", "-n", script, *paths]:
            has_options = any(path.startswith("-") for path in paths)
            return bool(_SED_PRINT_SCRIPT.fullmatch(script)) and not has_options
        case ["uniq", *arguments]:  # a second path is its output file
            return all(re.fullmatch(r"-[cdiu]+", argument) for argument in arguments)
        case ["git", "--no-pager", *arguments]:
            return _is_read_command(["git", *arguments])
        case ["git", subcommand, *_] if subcommand not in _GIT_READ_COMMANDS:
            return False
        case [program, *arguments] if program in _WRITE_OPTIONS:
            return not any(map(_WRITE_OPTIONS[program].match, arguments))
    return bool(words) and words[0] in _READ_PROGRAMS
