"""The directory hashes that identified code in work stored by release 0.1, to find that work."""

import sys
from collections.abc import Iterable
from pathlib import Path

from car_core.file_access import is_user_file
from car_core.trace import compute_hash

_SOURCE_SUFFIXES = (".py", ".txt", ".md", ".yaml", ".yml", ".j2", ".jinja")


def hash_directory(directory: Path) -> str:
    """Return a hash of the code and prompt files directly in `directory`."""
    files = sorted(p for p in directory.iterdir() if p.suffix in _SOURCE_SUFFIXES and p.is_file())
    return compute_hash([(p.name, p.read_bytes().splitlines()) for p in files])


def compute_legacy_version(directories: Iterable[Path]) -> str:
    """Hash `directories` and their subdirectories from which modules have been imported."""
    module_directories = {
        Path(file).parent
        for name, module in [*sys.modules.items()]
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and is_user_file(file)
        and name.partition(".")[0] not in ("__main__", "pages")
    }

    def hash_tree(root: Path) -> list[str]:
        tree = {root, *(path for path in module_directories if path.is_relative_to(root))}
        return sorted(hash_directory(path) for path in tree if path.is_dir())

    return compute_hash(sorted(map(hash_tree, set(directories))))
