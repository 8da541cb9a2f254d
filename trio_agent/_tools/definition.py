"""`Tool`: a definition, checked and compiled once."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack

import attrs
import trio

from .._core.attachments import File, Image
from .._core.copies import copy_json
from .._core.errors import SchemaValidationError, Target
from .._core.jsontext import valid_text
from .._schema.compile import compile_schema
from .._schema.schema import Invalid, Schema
from .._schema.values import to_json, validate_value
from .callbacks import check_takes_turn, is_async, show_options, takes_second, with_second
from .checks import OnError, check_count, check_on_error, check_options, check_seconds, check_type
from .context import Deps, Deps_contra, ToolContext

T = TypeVar("T")
CallCallback: TypeAlias = Callable[[Any], Any] | Callable[[Any, ToolContext[Deps]], Any]
"""`fn(input)` or `fn(input, context)`, plain or async."""

_NEXT_TURN_PARAMS: dict[str, tuple[Any, str]] = {
    "model": (str | None, "a string"),
    "instructions": (str | None, "a string"),
    "temperature": (int | float | None, "a number"),
    "max_output_tokens": (int | None, "an integer"),
    "top_p": (int | float | None, "a number"),
    "tools": (Iterable | None, "a list of tools"),
}
_ATTACHMENTS = frozenset({Image, File})
_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_INVALID: dict[Target, str] = {
    "tool_input": "invalid arguments for tool {!r}",
    "tool_output": "tool {!r} gave an invalid result",
    "tool_event": "tool {!r} published invalid progress",
}


@attrs.frozen
class Final(Generic[T]):
    """A generator tool's result. Whatever else it yields is progress."""

    value: T
    """The result."""


@attrs.frozen
class Body:
    """A tool's work as a function of input and context, with what is needed to run it."""

    call: Callable[[Any, Any], Any]
    is_async: bool
    takes_context: bool
    function: Callable[..., Any] | None = None  # what `@tool` decorated

    def __call__(self, input: Any, context: ToolContext[Any]) -> Any:
        return self.call(input, context)


@attrs.frozen
class CompiledTool:
    """A tool's options in the form that the engine uses. Each check raises `Invalid`."""

    id: str
    parameters: Mapping[str, Any]  # never handed out, since journals and validators share it
    body: Body | None  # None if the application does the work
    in_thread: bool
    callbacks: Mapping[str, Callable[[Any, Any], Any]]  # the options that are functions
    input_checks: tuple[Callable[[Any], Any], ...]
    check_output: Callable[[Any], Any]
    check_progress: Callable[[Any], Any]

    def check_input(self, value: Any) -> Any:
        for check in self.input_checks:
            value = check(value)
        return value

    def check_result(self, value: Any) -> tuple[Any, tuple[Image | File, ...]]:
        """The result as JSON, and the images and files that were in it."""
        parts = (value,) if type(value) in _ATTACHMENTS else value
        if type(parts) not in (list, tuple) or _ATTACHMENTS.isdisjoint(map(type, parts)):
            return self.check_output(value), ()
        attachments = tuple(part for part in parts if isinstance(part, Image | File))
        rest = [part for part in parts if not isinstance(part, Image | File)]
        if all(isinstance(part, str) for part in rest):
            rest = ["\n".join(rest)]
        return self.check_output(rest[0] if len(rest) == 1 else rest), attachments

    def error(self, target: Target, call_id: str, problem: Exception) -> SchemaValidationError:
        """The public error for a value that failed one of the checks."""
        error = SchemaValidationError(
            f"{_INVALID[target].format(self.id)}: {problem}",
            target=target,
            tool_name=self.id,
            tool_call_id=call_id,
        )
        error.__cause__ = problem.__cause__ if isinstance(problem, Invalid) else problem
        return error


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool(Generic[Deps_contra]):
    """Something that a model can call. Make one with `@tool` or `define_tool`.

    Its options can be read as attributes, and `attrs.evolve` gives a changed copy. Callbacks may
    be plain or async. Plain ones run on Trio's thread, except for `execute` and `undo`.

    `Tool[MyDeps]` is a tool that needs those `deps`. A bare `Tool` is any tool.
    """

    id: str
    """The name that the model calls it by: 1 to 64 letters, digits, `_` and `-`."""
    description: str = ""
    """Tells the model what the tool is for."""
    parameters: Mapping[str, Any] = attrs.field(default=None)
    """The JSON Schema of the arguments. By default it is derived from `input_schema`."""
    execute: CallCallback[Deps_contra] | Literal[False] | None = None
    """Does the work. With `False`, the run pauses until the application supplies the output."""
    timeout: float | CallCallback[Deps_contra] | None = None
    """The most seconds that a call may take, or a function that gives them."""
    cleanup_timeout: float = 5
    """Seconds for each `defer`, for `undo`, and for a cancelled thread or process to end."""
    input_schema: Any = None
    """Validates the arguments. What it returns is the tool's input."""
    output_schema: Any = None
    """Validates the result."""
    event_schema: Any = None
    """Validates each value of progress."""
    on_tool_called: CallCallback[Deps_contra] | None = None
    """Takes the place of `execute`. A value is the result, and `None` pauses the run."""
    on_response_received: CallCallback[Deps_contra] | None = None
    """Checks or transforms an output that the application supplies."""
    require_approval: bool | CallCallback[Deps_contra] = False
    """Whether a call waits for a person's approval."""
    on_error: OnError | None = None
    """`"fail-run"` or `"return-to-model"`. By default, the agent's `on_tool_error`."""
    next_turn_params: Mapping[str, Any] | None = None
    """Agent options for the one request that follows a completed call."""
    read_only: bool = False
    """The tool changes nothing, so a call may run again, start early, or overtake another."""
    idempotent: bool = False
    """A call that was cut short may run again, with the same `idempotency_key`."""
    durable: bool = False
    """The tool's effects are all in its `context.call`s, so it is safe to enter it again."""
    undo: Callable[[Any, Any, ToolContext[Deps_contra]], Any] | None = None
    """`fn(input, result, context)`, which reverses a call if the durable call around it fails."""
    parallel_safe: bool = True
    """With `False`, no other call of its turn runs beside a call of this tool."""
    pinned: bool = False
    """With `True`, no history strategy clears or leaves out this tool's results."""
    limiter: trio.CapacityLimiter | CallCallback[Deps_contra] | None = None
    """Bounds this tool's calls across all the runs that share the limiter."""
    isolation: Literal["process"] | None = None
    """With `"process"`, a plain function runs in a process of its own, which can be killed."""
    max_result_chars: int = 200_000
    """How much of a result the model sees. It gets the head and the tail."""

    # `attrs.evolve` passes `parameters` on. This tells us when it was derived, and must be again.
    _derived_parameters: Mapping[str, Any] | None = None
    compiled: CompiledTool = attrs.field(init=False)
    """For the library's own use."""

    def __attrs_post_init__(self) -> None:
        check_type("a tool's id", self.id, str, "a string")
        if not _ID.fullmatch(self.id):
            raise ValueError(f"a tool's id is 1 to 64 letters, digits, _ and -, not {self.id!r}")
        given = None if self.parameters is self._derived_parameters else self.parameters
        try:
            self._check_options()
            parameters, input_checks = _compile_input(given, self.input_schema)
            compiled = self._compile(parameters, input_checks)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"tool {self.id!r}: {error}") from error.__cause__
        object.__setattr__(self, "description", valid_text(self.description))
        object.__setattr__(self, "parameters", parameters := copy_json(parameters))
        object.__setattr__(self, "_derived_parameters", parameters if given is None else None)
        object.__setattr__(self, "compiled", compiled)

    def __repr__(self) -> str:
        return f"<Tool {self.id}>"

    @property
    def function(self) -> Callable[..., Any] | None:
        """What `@tool` decorated, or else `execute`. `None` if the tool has no function."""
        function = self.execute.function if isinstance(self.execute, Body) else self.execute
        return function if callable(function) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function that the tool was made from, with no validation and no timeout.

        This is for unit tests. `trio_agent.testing.call_tool` calls a tool as a run would.
        """
        if (function := self.function) is None:
            raise TypeError(f"tool {self.id!r} has no function to call")
        return function(*args, **kwargs)

    def _check_options(self) -> None:
        check_type("description", self.description, str, "a string")
        if self.timeout is not None and not callable(self.timeout):
            check_seconds("timeout", self.timeout)
        check_seconds("cleanup_timeout", self.cleanup_timeout, zero=True)
        check_count("max_result_chars", self.max_result_chars)
        if self.on_error is not None:
            check_on_error("on_error", self.on_error)
        for name, kind, wanted in (
            ("require_approval", bool, "a bool or a function"),
            ("limiter", trio.CapacityLimiter | None, "a trio.CapacityLimiter or a function"),
            ("on_response_received", type(None), "a function"),
            ("undo", type(None), "a function"),
        ):
            if not callable(getattr(self, name)):
                check_type(name, getattr(self, name), kind, wanted)
        for name in ("read_only", "idempotent", "durable", "parallel_safe", "pinned"):
            check_type(name, getattr(self, name), bool, "a bool")
        if self.undo is not None:
            _check_undo(self.undo)
        check_type("next_turn_params", self.next_turn_params, Mapping | None, "a dict")
        for name, value in (self.next_turn_params or {}).items():
            _check_next_turn_param(name, value)
        if self.isolation not in (None, "process"):
            raise ValueError(f"isolation must be 'process' or None, not {self.isolation!r}")

    def _compile(
        self, parameters: Mapping[str, Any], input_checks: tuple[Callable[[Any], Any], ...]
    ) -> CompiledTool:
        body = self._compile_body()
        if self.isolation and (body is None or body.is_async):
            raise TypeError("isolation='process' needs a plain function as execute")
        if self.isolation and body is not None and body.takes_context:
            raise TypeError("a context cannot cross to another process: drop it, or isolation")
        if self.durable and (body is None or not body.is_async or self.on_tool_called):
            raise TypeError("durable=True needs an async function, which can await context.call")
        callbacks = {
            name: with_second(getattr(self, name), name)
            for name in ("timeout", "limiter", "require_approval", "on_response_received")
            if callable(getattr(self, name))
        }
        return CompiledTool(
            self.id,
            parameters,
            body,
            in_thread=body is not None and not body.is_async and not self.isolation,
            callbacks=callbacks,
            input_checks=input_checks,
            check_output=_compile_outgoing(self.output_schema),
            check_progress=_compile_outgoing(self.event_schema),
        )

    def _compile_body(self) -> Body | None:
        execute = self.execute
        if self.on_tool_called is not None:
            if execute is not None and execute is not False:
                raise TypeError("give execute or on_tool_called, not both")
            # Like every callback, and unlike `execute`, a plain one runs on Trio's thread.
            return Body(with_second(self.on_tool_called, "on_tool_called"), True, True)
        if execute is None:
            raise TypeError("give execute (False if the application does it) or on_tool_called")
        if execute is False:
            return None
        if isinstance(execute, Body):
            return execute
        takes_context = takes_second(execute, "execute")
        return Body(with_second(execute, "execute"), is_async(execute), takes_context)


def _check_undo(undo: Callable[..., Any]) -> None:
    try:
        inspect.signature(undo).bind(None, None, None)
    except TypeError:
        raise TypeError("undo must take three arguments: input, result and context") from None
    except ValueError:  # some built-ins have no signature
        pass


def _check_next_turn_param(name: str, value: Any) -> None:
    if name not in _NEXT_TURN_PARAMS:
        raise ValueError(f"next_turn_params can set {tuple(_NEXT_TURN_PARAMS)}, not {name!r}")
    if callable(value) and not isinstance(value, Tool):
        check_takes_turn(name, value)
    else:
        check_type(name, value, *_NEXT_TURN_PARAMS[name])


def _compile_input(
    parameters: Any, input_schema: Any
) -> tuple[Mapping[str, Any], tuple[Callable[[Any], Any], ...]]:
    """What the model is shown, and the checks that its arguments go through."""
    own = input_schema if input_schema is None else compile_schema(input_schema)
    checks = () if own is None else (own.validate,)
    if parameters is None:
        shown = own.json_schema if own else None
        if not isinstance(shown, Mapping) or not _admits_objects(shown):
            shown = {"type": "object", "properties": {}}
        return shown, checks
    check_type("parameters", parameters, Mapping, "a JSON Schema (a type goes in input_schema)")
    schema = compile_schema(dict(parameters))
    if not _admits_objects(parameters):
        raise ValueError("parameters must describe an object, since arguments are always one")
    return schema.json_schema or {"type": "object"}, (schema.validate, *checks)


def _admits_objects(schema: Mapping[str, Any]) -> bool:
    return "object" in schema.get("type", "object")


def _compile_outgoing(spec: Any) -> Callable[[Any], Any]:
    """A function from what a tool gives to its checked JSON form."""
    if spec is None:
        return to_json
    schema: Schema = compile_schema(spec)
    return lambda value: to_json(validate_value(schema, value))


def tool_id(name: str) -> str:
    """The nearest thing to `name` that is a valid id for a tool."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]


class SubAgentOptions(TypedDict, total=False):
    """The options of `Tool` that `agent.as_tool` takes."""

    timeout: float | CallCallback | None
    cleanup_timeout: float
    require_approval: bool | CallCallback
    on_error: OnError | None
    next_turn_params: Mapping[str, Any] | None
    limiter: trio.CapacityLimiter | CallCallback | None
    max_result_chars: int
    parallel_safe: bool
    pinned: bool
    read_only: bool


class ToolOptions(SubAgentOptions, total=False):
    """The options that `@tool` and `define_tool` take. Each is described under `Tool`."""

    description: str
    output_schema: Any
    event_schema: Any
    on_response_received: CallCallback | None
    idempotent: bool
    durable: bool
    undo: Callable[[Any, Any, ToolContext[Any]], Any] | None
    isolation: Literal["process"] | None


TOOL_FIELDS = [f for f in attrs.fields(Tool) if f.init and not f.name.startswith("_")]


def new_tool(**options: Any) -> Tool:
    check_options(options, [field.name for field in TOOL_FIELDS])
    return Tool(**options)


def define_tool(
    *,
    id: str,
    execute: CallCallback[Deps] | Literal[False] | None = None,
    on_tool_called: CallCallback[Deps] | None = None,
    parameters: Mapping[str, Any] | None = None,
    input_schema: Any = None,
    **options: Unpack[ToolOptions],
) -> Tool[Deps]:
    """Define a tool from a JSON Schema and a function.

    Args:
        id: The name that the model calls it by.
        execute: `fn(input)` or `fn(input, context)`. An async function or generator runs in a
            task, and a plain one in a thread. With `False`, the run pauses until the application
            supplies the output.
        on_tool_called: Takes the place of `execute` in an interactive tool. A value is the
            result, and `None` pauses the run.
        parameters: The JSON Schema of the arguments.
        input_schema: A type or a validator for the arguments.
        **options: The other fields of `Tool`, which describes each.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: An option has a wrong value.
    """
    return new_tool(
        id=id,
        execute=execute,
        on_tool_called=on_tool_called,
        parameters=parameters,
        input_schema=input_schema,
        **options,
    )


show_options(define_tool, TOOL_FIELDS)
