"""Classes that allow only the names, arguments and types in the description of the API."""

import enum
import functools
import json
import os
from pathlib import Path

API = json.loads(Path(os.environ["POPART_API"]).read_text())
ENUMS = {name: enum.Enum(name, list(members)) for name, members in API["enums"].items()}
PLAIN_TYPES = {
    **dict.fromkeys(("int", "int64_t", "uint64_t", "unsigned", "size_t"), int),
    **dict.fromkeys(("string", "TensorId"), str),
    **dict.fromkeys(("py::dict", "AnchorReturnTypeMap"), dict),
    "bool": bool,
    "float": (float, int),
}


class popart_exception(Exception):
    pass


def require(condition, message):
    if not condition:
        raise popart_exception(message)


def _has_type(value, kind):
    if kind in PLAIN_TYPES:
        return isinstance(value, PLAIN_TYPES[kind]) and (kind == "bool") == isinstance(value, bool)
    if kind in ENUMS:
        return isinstance(value, ENUMS[kind])
    if kind in API["classes"]:
        return kind in _lineage(type(value).__name__)
    if kind == "map<string, string>":
        return all(isinstance(each, str) for pair in value.items() for each in pair)
    if kind.startswith("vector<"):
        return isinstance(value, list) and all(_has_type(each, kind[7:-1]) for each in value)
    return callable(value) if kind.startswith("function<") else True


def _lineage(name):
    bases = API["classes"].get(name, {}).get("bases", ())
    return [name, *(each for base in bases for each in _lineage(base))]


def _default(value):
    if isinstance(value, dict) and "enum" in value:
        members = ENUMS[value["enum"]].__members__
        return members.get(value["member"], next(iter(members.values())))
    return None if isinstance(value, dict) and "expr" in value else value


def _bind(overloads, positional, named):
    """All arguments in order, by the first overload that fits."""
    for formals in (overload["args"] for overload in overloads):
        rest = formals[len(positional) :]
        names = {each["name"] for each in rest if not each.get("positional_only")}
        is_complete = all("default" in each or each.get("name") in named for each in rest)
        if len(positional) <= len(formals) and named.keys() <= names and is_complete:
            given = [*zip(positional, formals)]
            given += [(named[each["name"]], each) for each in rest if each["name"] in named]
            if all(_has_type(value, each.get("type", "")) for value, each in given):
                return [
                    *positional,
                    *(named.get(x["name"], _default(x.get("default"))) for x in rest),
                ]
    raise TypeError(f"incompatible function arguments: {positional}, {named}")


def strict(cls):
    """Each public method has to be PopART's, and gets its arguments as PopART would bind them."""
    entries = [API["classes"][name] for name in _lineage(cls.__name__)[::-1]]
    methods = {name: x for entry in entries for name, x in entry["methods"].items()}
    cls._fields = {name: x for entry in entries for name, x in entry.get("fields", {}).items()}

    def checked(name, function):
        @functools.wraps(function)
        def method(self, *positional, **named):
            return function(self, *_bind(methods[name], positional, named))

        return method

    for name in dir(cls):
        function = getattr(cls, name)
        if name == "__init__" or not name.startswith("_"):
            assert name in methods, f"{cls.__name__}.{name} is not PopART's"
            if not methods[name][0].get("static"):
                setattr(cls, name, checked(name, function))
    return cls


class Record:
    """An object with fields."""

    def __init__(self, *arguments):
        self._arguments = arguments

    def __getattr__(self, name):
        if name not in self._fields:
            raise AttributeError(name)
        field = self._fields[name]
        nested = [each for each in Record.__subclasses__() if each.__name__ == field.get("type")]
        return (
            vars(self).setdefault(name, nested[0]()) if nested else _default(field.get("default"))
        )

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            if not self._fields.get(name, {}).get("writable"):
                raise AttributeError(f"{type(self).__name__} has no field {name}")
            if not _has_type(value, self._fields[name]["type"]):
                raise TypeError(f"{name} cannot be {value!r}")
        vars(self)[name] = value


def described(value):
    """For `json.dumps`."""
    if isinstance(value, enum.Enum):
        return value.name
    fields = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    return fields or value._arguments
