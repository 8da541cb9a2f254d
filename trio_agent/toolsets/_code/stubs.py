"""Tools as Python functions: their names, and the typed stubs that the model reads."""

import keyword
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from trio_agent import Tool

from .._results import result_schema

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 8  # types that nest more deeply than this are shown as `Any`
_NOTED = ("format", "pattern", "minimum", "maximum", "minItems", "maxItems", "maxLength")


@attrs.frozen
class Function:
    """A tool as a script sees it."""

    name: str
    tool: Tool
    parameters: Mapping[str, str]  # the tool's name for each parameter, by its Python name


def functions_for(tools: Iterable[Tool]) -> dict[str, Function]:
    """Each tool's function, by its name."""
    by_id = {tool.id: tool for tool in tools}
    return {
        name: Function(name, by_id[id], _python_names(_properties(_arguments(by_id[id]))))
        for name, id in _python_names(by_id).items()
    }


def stubs(functions: Iterable[Function]) -> str:
    classes: dict[str, str] = {}
    definitions = [_stub(function, classes) for function in functions]
    return "\n\n".join([*classes.values(), *definitions])


def _python_names(names: Iterable[str]) -> dict[str, str]:
    """`names`, by identifiers that are all different. A name that is an identifier is kept."""
    names = list(names)
    taken, result = set(filter(_is_identifier, names)), {}
    for name in names:
        python = name
        if not _is_identifier(name):
            python = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
            while python in taken or not _is_identifier(python):
                python += "_"
            taken.add(python)
        result[python] = name
    return result


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _required(schema: Mapping[str, Any]) -> list[str]:
    return names if isinstance(names := schema.get("required"), list) else []


def _target(root: Mapping[str, Any], reference: str) -> Mapping[str, Any]:
    target: Any = root if reference.startswith("#") else None
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else {}


def _arguments(tool: Tool) -> Mapping[str, Any]:
    """The schema of a tool's arguments. That of a class which contains itself is a reference."""
    reference = tool.parameters.get("$ref")
    return _target(tool.parameters, reference) if isinstance(reference, str) else tool.parameters


def _stub(function: Function, classes: dict[str, str]) -> str:
    tool, schema = function.tool, _arguments(function.tool)
    types, properties = _Types(tool.parameters, classes), _properties(schema)
    parameters, notes = [], []
    for python, name in function.parameters.items():
        each = properties[name]
        default = (
            repr(each["default"]) if isinstance(each, Mapping) and "default" in each else "..."
        )
        hint = types.of(each, f"{function.name}_{python}")
        parameters.append(f"{python}: {hint}{'' if name in _required(schema) else ' = ' + default}")
        notes += [f"{python}: {note}"] if (note := _note(each)) else []
    signature = ["*", *parameters] if parameters else []
    if schema.get("additionalProperties") or schema.keys() & {"anyOf", "oneOf", "allOf"}:
        signature.append("**more: Any")
        notes += [] if parameters else [f"The arguments' JSON Schema: {dict(tool.parameters)}"]
    result = result_schema(tool) or {}
    returns = _Types(result, classes).of(result, f"{function.name}_result")
    text = "\n".join(filter(None, [tool.description.strip(), *notes]))
    text = text.replace("\\", "\\\\").replace('"', "'")
    body = textwrap.indent(f'"""{text}"""' if text else "...", "    ")
    return f"async def {function.name}({', '.join(signature)}) -> {returns}:\n{body}"


def _note(schema: Any) -> str:
    """What a type hint cannot say about a value, on one line."""
    if not isinstance(schema, Mapping):
        return ""
    rules = [f"({key} {schema[key]})" for key in _NOTED if key in schema]
    return " ".join(" ".join([str(schema.get("description", "")), *rules]).split())


@attrs.define
class _Types:
    """Writes the type hints for one JSON Schema, and adds the classes that they need."""

    root: Mapping[str, Any]
    classes: dict[str, str]  # definitions, by name
    _references: dict[str, str] = attrs.Factory(dict)

    def of(self, schema: Any, name: str, depth: int = 0) -> str:
        """The hint for `schema`. If that takes a class, its name is made from `name`."""
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return "Any"
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._references:
                self._references[reference] = "Any"  # for where it refers to itself
                target, name = _target(self.root, reference), reference.rpartition("/")[2]
                self._references[reference] = self.of(target, name, depth + 1)
            return self._references[reference]
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return f"Literal[{', '.join(map(repr, values))}]"
        kind, members = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            members = [{**schema, "type": each} for each in kind]
        elif not members and len(schema.get("allOf", ())) == 1:
            members = schema["allOf"]
        if members and (isinstance(kind, list) or not _properties(schema)):
            return " | ".join(dict.fromkeys(self.of(each, name, depth + 1) for each in members))
        if kind == "array":
            return f"list[{self.of(schema.get('items'), f'{name}_item', depth + 1)}]"
        if _properties(schema) and kind in (None, "object"):
            return self._typed_dict(schema, name, depth)
        if kind == "object":
            return f"dict[str, {self.of(schema.get('additionalProperties'), name, depth + 1)}]"
        return _SCALARS.get(str(kind), "Any")

    def _typed_dict(self, schema: Mapping[str, Any], name: str, depth: int) -> str:
        properties, lines = _properties(schema), []
        as_class = all(map(_is_identifier, properties))
        for key, each in properties.items():
            hint = self.of(each, f"{name}_{key}", depth + 1)
            hint = hint if key in _required(schema) else f"NotRequired[{hint}]"
            line = f"    {key}: {hint}" if as_class else f"    {key!r}: {hint},"
            lines.append(f"{line}  # {note}" if (note := _note(each)) else line)
        body, words = "\n".join(lines), re.findall(r"[A-Za-z][A-Za-z0-9]*", name)
        name = "".join(word[0].upper() + word[1:] for word in words) or "Object"
        while True:
            header = f"class {name}(TypedDict):" if as_class else f'{name} = TypedDict("{name}", {{'
            text = f"{header}\n{body}" + ("" if as_class else "\n})")
            if _is_identifier(name) and self.classes.setdefault(name, text) == text:
                return name
            name += "_"
