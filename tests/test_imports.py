"""Imports inside functions and in child programs may run only on a GPU, so their names are checked here."""

import ast
import re
from pathlib import Path

from support import run_python

ROOT = Path(__file__).parent.parent
IMPORT_IN_TEXT = re.compile(r"from (memferry[\w.]*) import (\w+(?:, \w+)*)")


def names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("memferry"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"memferry(\.\w+){2,}", node.value):
                yield node.value
            for module, names in IMPORT_IN_TEXT.findall(node.value):
                yield from (f"{module}.{name}" for name in names.split(", "))


def test_every_name_taken_from_memferry_exists():
    paths = [
        path for folder in ("src", "tests", "tools", "examples") for path in (ROOT / folder).rglob("*.py")
    ]
    names = sorted({name for path in paths for name in names_in(path.read_text())})
    # In this process, Triton's kernels may be imported only once its interpreter is on.
    run_python(f"import pkgutil; list(map(pkgutil.resolve_name, {names}))")
