"""From the values that JSON and keyword arguments give to the types that a dataclass declares."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints


class Scalar(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


SCALARS = {
    NoneType: Scalar("None", lambda x: x is None),
    bool: Scalar("True or False", lambda x: isinstance(x, Integral) and x in (0, 1)),
    int: Scalar("a whole number", lambda x: _is_number(x, Integral)),
    float: Scalar("a number", _is_number),
    str: Scalar("a string", lambda x: isinstance(x, str) or _is_number(x)),  # a mask's value may be a number
    Path: Scalar("a path", lambda x: isinstance(x, (str, os.PathLike))),
}
UNIONS = (Union, UnionType)

types_of: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def convert(name: str, value: Any, kind: Any) -> Any:
    """A list becomes a tuple, and so does a lone item. A value of the wrong type is a ValueError."""
    try:
        return _convert(value, kind)
    except TypeError:
        raise ValueError(f"{name} must be {_describe(kind)}, got {value!r}") from None


def fits_json(kind: Any) -> bool:
    """Whether `convert` can bring a value of this type back from JSON."""
    if get_origin(kind) in (*UNIONS, tuple):
        return all(part is ... or fits_json(part) for part in get_args(kind))
    if get_origin(kind) is Literal:
        return all(fits_json(type(choice)) for choice in get_args(kind))
    return kind in SCALARS and kind is not Path


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in UNIONS:
        for part in parts:
            with suppress(TypeError):
                return _convert(value, part)
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        items = value if isinstance(value, (tuple, list)) else [value]
        kinds = parts[:1] * len(items) if ... in parts else parts
        if len(kinds) == len(items):
            return tuple(map(_convert, items, kinds))
    elif kind not in SCALARS:
        return value
    elif SCALARS[kind].accepts(value):
        return None if value is None else kind(value)
    raise TypeError


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in UNIONS:
        return " or ".join(map(_describe, parts))
    if origin is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if origin is tuple:
        return f"[{', '.join('...' if part is ... else _describe(part) for part in parts)}]"
    return SCALARS[kind].description if kind in SCALARS else str(kind)
