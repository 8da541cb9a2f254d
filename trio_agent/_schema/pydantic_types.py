"""Types that pydantic describes, builds and serialises. It is imported only when one is used."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._core.jsontext import encode
from .dialect import ADVISORY, subschemas
from .schema import clip, reason
from .structuring import BuildError

# The kinds of pydantic core schema that read an object, and by default ignore its unknown keys.
_CLASSES = ("model", "dataclass", "typed-dict")
_WRONG_KEYS = ("extra_forbidden", "unexpected_keyword_argument", "missing")


def is_pydantic(cls: object) -> bool:
    """Whether pydantic defines how `cls` is validated and serialised."""
    return "pydantic" in sys.modules and (
        hasattr(cls, "__get_pydantic_core_schema__") or hasattr(cls, "__pydantic_validator__")
    )


def is_constraint(note: object) -> bool:
    """Whether `note`, from an `Annotated`, is one that pydantic would enforce."""
    library = type(note).__module__.partition(".")[0]
    return library in ("pydantic", "annotated_types") or is_pydantic(note)


class PydanticType:
    """A type that pydantic handles. Raises `TypeError` if pydantic cannot describe it.

    A model ignores unknown keys, so in a union a model with no required fields would match any
    object, and a faulty answer meant for another member would be lost. Models therefore refuse
    unknown keys if `in_union` is set, or if the type contains such a union itself.
    """

    def __init__(self, hint: Any, *, in_union: bool) -> None:
        try:
            import pydantic
        except ImportError:
            raise TypeError(f"install pydantic to enforce the constraints of {hint!r}") from None
        self._hint = hint
        try:
            self._adapter = pydantic.TypeAdapter(hint)
            self._schema = self._adapter.json_schema(schema_generator=_schema_generator())
        except Exception as error:
            raise TypeError(f"pydantic cannot describe {hint!r}: {reason(error)}") from error
        self._validate: Callable[[bytes], Any] = self._adapter.validator.validate_json
        self._is_closed = in_union or _has_union_of_classes(self._adapter.core_schema)
        if self._is_closed:
            self._validate = _closed_validator(self._adapter.core_schema)
            for each in subschemas(self._schema):
                if "properties" in each:
                    each.setdefault("additionalProperties", False)

    def describe(self, defs: dict[str, Any], reserve: Callable[[str], str]) -> dict[str, Any]:
        """Return the JSON Schema. Its definitions move to `defs`, under names from `reserve`."""
        schema = self._schema
        names = {name: reserve(name) for name in schema.get("$defs", ())}
        for each in subschemas(schema):
            each.pop("discriminator", None)  # an OpenAPI annotation that uses the old names
            if (name := each.get("$ref", "").removeprefix("#/$defs/")) in names:
                each["$ref"] = f"#/$defs/{names[name]}"
        defs |= {names[name]: each for name, each in schema.pop("$defs", {}).items()}
        return schema

    def build(self, value: Any) -> Any:
        """Validate JSON with pydantic. Raises `BuildError`."""
        from pydantic import ValidationError

        try:
            return self._validate(encode(value))
        except ValidationError as error:
            # In a union, the members that expect other keys are not the ones that were meant.
            faults = error.errors(include_url=False)
            fault = min(faults, key=lambda each: each["type"] in _WRONG_KEYS)
            problem = f"{clip(fault['msg'], 1000)}, got {clip(repr(fault['input']))}"
            raise BuildError(problem, error, list(_path(value, fault))) from None
        except Exception as error:
            raise BuildError(reason(error), error) from None

    def is_instance(self, value: Any) -> bool:
        """Whether `value` is of this type already. A model's validators do not run again."""
        is_class, models = isinstance(self._hint, type), list(_models_in(value))
        if not (isinstance(value, self._hint) if is_class else models):
            return False  # plain data has yet to go through the validators in `Annotated`
        if not self._is_closed and not self._classes.issuperset(map(type, models)):
            return False  # pydantic users rely on a base model to hide the fields of a subclass
        try:
            self._adapter.dump_python(value, warnings="error")  # checks the types of the fields
            return is_class or bool(self._adapter.validate_python(value, strict=True) == value)
        except Exception:
            return False

    @functools.cached_property
    def _classes(self) -> set[Any]:
        return {node.get("cls") for node in _core_nodes(self._adapter.core_schema)}


def _models_in(value: Any) -> Iterator[Any]:
    if is_pydantic(type(value)):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _models_in(each)


def _path(value: Any, fault: Any) -> Iterator[str | int]:
    """Yield the steps to a fault, without the names of union members that pydantic adds."""
    for step in fault["loc"]:
        if (type(value) is dict and step in value) or (
            type(value) is list and step in range(len(value))
        ):
            value = value[step]
            yield step
    if fault["type"] == "missing":
        yield from fault["loc"][-1:]


@functools.cache
def _schema_generator() -> Any:
    """Return a generator that marks as `ADVISORY` whatever a user's validator sees first.

    Such a validator is there to accept input that the schema does not describe.
    """
    from pydantic.json_schema import GenerateJsonSchema

    def mark(core: Any, schema: dict[str, Any]) -> dict[str, Any]:
        module = getattr(core["function"]["function"], "__module__", None) or ""
        is_pydantics_own = module.partition(".")[0] == "pydantic"
        return schema if is_pydantics_own else schema | {"$comment": ADVISORY}

    class Generator(GenerateJsonSchema):
        def generate_inner(self, schema: Any) -> dict[str, Any]:
            described = super().generate_inner(schema)
            # pydantic may strip or rewrite a string before it checks the length or the pattern.
            rewrites = schema["type"] == "function-after" or any(
                schema.get(option) or getattr(self._config, f"str_{option}", False)
                for option in ("strip_whitespace", "to_lower", "to_upper")
            )
            if rewrites and described.keys() & {"minLength", "maxLength", "pattern"}:
                return described | {"$comment": ADVISORY}
            return described

        def function_before_schema(self, schema: Any) -> dict[str, Any]:
            return mark(schema, super().function_before_schema(schema))

        def function_wrap_schema(self, schema: Any) -> dict[str, Any]:
            return mark(schema, super().function_wrap_schema(schema))

        def function_plain_schema(self, schema: Any) -> dict[str, Any]:
            return mark(schema, super().function_plain_schema(schema))

    return Generator


def _core_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every schema in a pydantic core schema."""
    if type(node) is dict:
        if type(node.get("type")) is str:
            yield node
            node = {key: node[key] for key in node.keys() - {"default", "metadata"}}
        node = list(node.values())
    if type(node) in (list, tuple):
        for each in node:
            yield from _core_nodes(each)


def _has_union_of_classes(core: Any) -> bool:
    """Whether a union with no discriminator has two members that can hold an object."""
    objects = (*_CLASSES, "definition-ref", "dict")
    return any(
        sum(any(n["type"] in objects for n in _core_nodes(each)) for each in node["choices"]) > 1
        for node in _core_nodes(core)
        if node["type"] == "union"
    )


def _closed_validator(core: Any) -> Callable[[bytes], Any]:
    """Return a validator that refuses unknown keys, except in models with `extra="allow"`."""
    import pydantic
    from pydantic_core import SchemaValidator

    def copy(node: Any) -> Any:
        if type(node) is dict:
            return {key: copy(each) for key, each in node.items()}
        return type(node)(map(copy, node)) if type(node) in (list, tuple) else node

    any_closed = False
    for node in _core_nodes(core := copy(core)):
        if node.get("extra_behavior") == "ignore":
            node["extra_behavior"] = "forbid"
        if node["type"] in _CLASSES:
            config = node.setdefault("config", {})
            if config.get("extra_fields_behavior") != "allow":
                config["extra_fields_behavior"], any_closed = "forbid", True
    try:
        # Without this, pydantic would reuse the validator that each class already has.
        return SchemaValidator(core, _use_prebuilt=False).validate_json
    except TypeError:  # pydantic before 2.13. Version 2.12 can forbid extra keys in every model.
        forbid = any_closed and pydantic.VERSION.startswith("2.12")
        options: Any = {"extra": "forbid"} if forbid else {}
        return functools.partial(SchemaValidator(core).validate_json, **options)


def dump_pydantic(value: Any, *, computed: bool, fallback: Callable[[Any], Any]) -> Any:
    """Return what pydantic would write as JSON, but with any NaN or infinity still in it."""
    cls: type = type(value)
    dump = functools.partial(
        _adapter(cls).dump_python, value, by_alias=True, round_trip=not computed
    )
    try:
        written = dump(mode="json")
    except ValueError:  # a field holds something that pydantic does not know, such as an array
        written = dump(mode="json", fallback=fallback)
    return _restore_floats(written, dump(warnings=False))


@functools.lru_cache(256)
def _adapter(cls: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


def _restore_floats(written: Any, original: Any) -> Any:
    if written is None and isinstance(original, float) and not math.isfinite(original):
        return original
    if type(written) is dict and isinstance(original, dict) and len(written) == len(original):
        return dict(
            zip(written, map(_restore_floats, written.values(), original.values()), strict=True)
        )
    if (
        type(written) is list
        and isinstance(original, list | tuple)
        and len(written) == len(original)
    ):
        return list(map(_restore_floats, written, original))
    return written
