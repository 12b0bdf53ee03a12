import pytest

import car_core as car
from car_core.trace import ToolCall, as_text

TRACE = car.Trace([])


def get_kind(command, tool="bash", kinds=None):
    return TRACE.get_call_kind(ToolCall("", tool, as_text({"command": command})), kinds)


@pytest.mark.parametrize(
    "command",
    [
        "ls",
        'cd /repo && find . -path "*/separable*" -type f 2>/dev/null | head -20',
        "sed -n '10,20p' a.py; cat b.py 2>&1 | sort | uniq -c",
        "git --no-pager diff HEAD~1 # rm x",
        "grep -rn 'rm -rf $(x) > y' *.py || true",
        ["bash", "-lc", "git status"],
        ["cat", "a b"],
    ],
)
def test_read_only_command_is_a_read(command):
    assert get_kind(command) == "read"


@pytest.mark.parametrize(
    "command",
    [
        "",
        "ls > out",
        "ls >&out",
        "ls >&2x",
        "ls; rm x",
        "ls\nrm x",
        "ls $(rm x)",
        'echo "`rm x`"',
        "cat <(rm x)",
        "cat <<EOF > f\nx\nEOF",
        "find . -delete",
        "find . '-del'ete",
        "find . {-delete,-print}",
        "find . $OPTION",
        "find . 2>/dev/null -delete",
        "sed -i s/a/b/ f",
        "sed -n 'w out' f",
        "sed -n 1p -i f",
        "sort -uo f f",
        "uniq a b",
        "git checkout .",
        "git diff --output=f",
        "PATH=. ls",
        "./ls",
        "ls | tee f",
        "ls | xargs rm",
        "cd src && ls",
        "ls && cd /tmp",
        "python -c 'print(1)'",
        "ls 'unterminated",
        ["bash", "-lc", "rm x"],
    ],
)
def test_any_other_command_is_not_a_read(command):
    assert get_kind(command) == "unknown"


def test_only_a_shell_tool_of_unknown_kind_is_parsed():
    assert get_kind("ls", tool="robot") == "unknown"
    assert get_kind("ls", kinds={"bash": "write"}) == "write"
