"""Users' classes in a saved tree: named tuples, dataclasses, and dicts that add only methods.

A file has the class's name and the items. Loading imports nothing and calls no constructor.
"""

import dataclasses
import sys
from typing import Any

from memferry.errors import report_slow_path
from memferry.files.layout import brief

TAGS = ("namedtuple", "dataclass", "dictclass")


def tag_of(kind: Any) -> str | None:
    """None unless the items are all that there is to such an object."""
    if not isinstance(kind, type) or hasattr(kind, "__del__"):
        return None
    if issubclass(kind, tuple):
        return "namedtuple" if hasattr(kind, "_fields") else None
    if issubclass(kind, dict):
        is_plain = kind.__new__ is dict.__new__ and kind.__init__ is dict.__init__
        return "dictclass" if is_plain and not getattr(kind, "__slots__", ()) else None
    return "dataclass" if dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__ else None


def take_apart(value: Any, tag: str) -> tuple[str, dict[Any, Any]]:
    """The name of its class and its items, or a TypeError that says why those would not bring it back."""
    kind = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _find(name) is not kind:
        raise TypeError(f"a load could not find the class {name}; define it at the top of a module")
    if tag == "dictclass":
        items, attributes = dict(dict.items(value)), []
    else:
        attributes = _fields(kind, tag)
        if unset := [field for field in attributes if not hasattr(value, field)]:
            raise TypeError(f"a {kind.__name__} has no value for {unset}")
        items = {field: getattr(value, field) for field in attributes}
    state = vars(value) if kind.__dictoffset__ else {}
    if further := sorted(state.keys() - {*attributes, "__orig_class__"}):
        raise TypeError(f"a {kind.__name__} would lose its attributes {further}")
    return name, items


def put_together(tag: str, name: str, items: dict[Any, Any]) -> Any:
    """Without its class, the items still load."""
    kind = _find(name)
    if tag_of(kind) != tag or (tag != "dictclass" and _fields(kind, tag) != list(items)):
        plain = tuple(items.values()) if tag == "namedtuple" else items
        cause = "is not imported" if kind is None else "has changed since the save"
        report_slow_path(
            f"the class {brief(name)} {cause}, so it loads as a {type(plain).__name__}", warn=True
        )
        return plain
    if tag == "namedtuple":
        return tuple.__new__(kind, items.values())
    if tag == "dictclass":
        value = dict.__new__(kind)
        dict.update(value, items)
        return value
    value = object.__new__(kind)
    for field, item in items.items():
        object.__setattr__(value, field, item)
    return value


def _fields(kind: Any, tag: str) -> list[str]:
    return list(kind._fields) if tag == "namedtuple" else [field.name for field in dataclasses.fields(kind)]


def _find(name: str) -> Any:
    """`getattr` could make a module import another."""
    module, path = name.split(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, (type, type(sys))) else None
    return found
