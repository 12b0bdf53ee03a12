"""Check that the source uses no POSIX-only API and no locale-dependent encoding."""

import ast

from car_core.paths import APP_DIRECTORY

POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}
POSIX_NAMES = {"fork", "getuid", "killpg", "setsid", "SIGKILL", "SIGALRM", "add_signal_handler"}


def _find_violations(node):
    match node:
        case ast.Import(names=names):
            return POSIX_MODULES.intersection(alias.name for alias in names)
        case ast.ImportFrom(module=module):
            return POSIX_MODULES & {module}
        case ast.Attribute(attr=name):
            return POSIX_NAMES & {name}
        case ast.Call(func=ast.Attribute(attr="read_text" | "write_text"), keywords=keywords):
            return {"encoding"} - {keyword.arg for keyword in keywords}
    return set()


def test_the_source_assumes_neither_posix_nor_a_locale():
    files = [*APP_DIRECTORY.glob("car_core/**/*.py"), *APP_DIRECTORY.glob("pages/**/*.py")]
    violations = [
        (path.name, node.lineno, names)
        for path in files
        for node in ast.walk(ast.parse(path.read_bytes()))
        if (names := _find_violations(node))
    ]
    assert files and not violations
