"""What becomes of a reply: a person's review, and the run's typed output."""

import re
from typing import Any

from .._core import journal as j
from .._core.copies import copy_json
from .._core.errors import SchemaValidationError, ToolError, describe
from .._core.internal import internal
from .._core.jsontext import loads, valid_text
from .._core.model import CUT_SHORT
from .._core.record import Record
from .._schema.schema import Invalid, Schema
from .._schema.values import validate_value
from .._tools.callbacks import invoke
from .._tools.checks import check_type
from .._tools.context import as_json
from .hooks import Review, ReviewRequest
from .options import Options
from .parts import Role, RunParts

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.DOTALL | re.IGNORECASE)


@internal
class Answer:
    """The typed output of a reply, or else the mistake to tell the model about."""

    output: Any = None
    mistake: SchemaValidationError | None = None


def is_answer(record: Record) -> bool:
    """Whether the last reply is meant as the run's answer, and was not cut short."""
    response = record.steps[-1].reply.response
    return not response.tool_calls and response.finish_reason not in CUT_SHORT


async def read_answer(parts: RunParts, agent: Options) -> Answer:
    """Parse and validate the last reply. An error that is not the model's fault is raised."""
    record = parts.record
    text = record.steps[-1].reply.response.text
    try:
        if not text.strip() and not any(step.calls for step in record.steps):
            raise Invalid("it is empty")
        output = await parse_output(agent, text)
        if (validate := agent.compiled.validate_output) is not None:
            output = await invoke(validate, output, parts.turn(len(record.steps) - 1))
    except (ValueError, ToolError) as error:
        return Answer(mistake=invalid_answer(error))
    return Answer(output)


async def parse_output(agent: Options, text: str) -> Any:
    """Raises `ValueError` or `ToolError` if `text` is not a valid answer."""
    schema = agent.compiled.output
    if agent.parse_output is None:
        return text if schema is None else _from_text(schema, text)
    value = await invoke(agent.parse_output, text)
    return value if schema is None else validate_value(schema, value)


def invalid_answer(error: Exception) -> SchemaValidationError:
    text = valid_text(str(error)) if isinstance(error, Invalid | ToolError) else describe(error)
    mistake = SchemaValidationError(f"the answer is invalid: {text}", target="agent_output")
    mistake.__cause__ = error.__cause__ if isinstance(error, Invalid) else error
    return mistake


def json_in(text: str) -> Any:
    """Parse a reply as JSON, which models like to fence. Raises `ValueError`."""
    fenced = _FENCED.fullmatch(text.strip())
    return loads(fenced[1] if fenced else text)


def _from_text(schema: Schema, text: str) -> Any:
    """Validate the JSON in `text`, or else the text itself."""
    try:
        value = json_in(text)
    except ValueError as error:
        try:
            return schema.validate(text)
        except Invalid as problem:
            if schema.json_schema is None:
                raise
            raise Invalid(f"it is not valid JSON ({error}), and as text: {problem}") from None
    if schema.json_schema is None:
        return schema.validate(value if isinstance(value, dict | list) else text)
    wants_text = schema.json_schema.get("type") == "string" and not isinstance(value, str)
    return schema.validate(text if wants_text else value)


async def review(parts: RunParts, role: Role, answer: Answer | None) -> j.Reviewed:
    """Ask each reviewer about the last reply. The first to hold it decides."""
    record = parts.record
    request = ReviewRequest(
        record.began.run_id,
        role.agent.id,
        len(record.steps) - 1,
        record.steps[-1].reply.response,
        tuple(record.messages),
        copy_json(parts.state.value),
        parts.deps,
        None if answer is None else answer.output,
    )
    for reviewer in role.hooks.reviewers:
        verdict = await invoke(reviewer, request)
        check_type("the result of human_review", verdict, Review | None, "a Review or None")
        if verdict is not None:
            payload, now = as_json(verdict.payload, "a review's payload"), parts.sources.now()
            return j.Reviewed(
                valid_text(verdict.reason), payload, now, role.hooks.pause_deadline(now)
            )
    return j.Reviewed()
