"""Compare two prompts on a data set with pydantic-evals: answers, tool use and cost.

pip install pydantic-evals
python evals.py                   # the model's part is scripted
python evals.py openai:gpt-5.5    # a real model
"""

import contextlib
import dataclasses
import re
import sys

import attrs
import trio
from pydantic_evals import Case, Dataset, increment_eval_metric, set_eval_attribute
from pydantic_evals.evaluators import EqualsExpected, Evaluator, EvaluatorContext
from pydantic_evals.reporting import EvaluationReport

from trio_agent import (
    ModelClient,
    ModelRequest,
    ModelResponse,
    ToolCall,
    Usage,
    create_agent,
    tool,
)
from trio_agent.clients import open_client
from trio_agent.testing import ScriptedClient

STOCK = {"kettle": 4, "toaster": 0, "blender": 12}
PROMPTS = {
    "brief": "Say how many we have.",
    "careful": "Say how many we have. Always look it up first.",
}


@tool(read_only=True)
async def count_stock(item: str) -> int:
    """How many of an item are in the warehouse. Name the item in the singular."""
    return STOCK.get(item, 0)


agent = create_agent(id="stock", tools=[count_stock], output_schema=int)


@dataclasses.dataclass
class LookedItUp(Evaluator):
    """Scores tool use: exactly one call, about the right item."""

    def evaluate(self, ctx: EvaluatorContext) -> bool:
        return ctx.attributes["calls"] == [("count_stock", {"item": ctx.name})]


dataset = Dataset(
    name="stock",
    cases=[
        Case(name=item, inputs=f"How many {item}s do we have?", expected_output=count)
        for item, count in STOCK.items()
    ],
    evaluators=[EqualsExpected(), LookedItUp()],
)


async def evaluate(prompt: str, client: ModelClient) -> EvaluationReport:
    candidate = attrs.evolve(agent, instructions=PROMPTS[prompt])

    async def answer(question: str) -> int:
        run = await candidate.run(question, client=client)
        calls = [(call.name, call.input) for step in run.steps for call in step.tool_calls]
        set_eval_attribute("calls", calls)
        increment_eval_metric("tokens", run.usage.total_tokens)
        if run.cost_is_known:
            increment_eval_metric("cost", run.usage.cost)
        return run.require_output()

    # pydantic-evals is built on AnyIO, so it runs on Trio as it is.
    return await dataset.evaluate(answer, name=prompt, max_concurrency=4, progress=False)


def scripted_model(request: ModelRequest) -> ModelResponse:
    """A stand-in that guesses unless it is told to look things up. Its usage is made up."""
    last, usage = request.messages[-1], Usage(100, 10, cost=0.001)
    if last.role == "tool":
        return ModelResponse(last.text, usage=usage)
    if "look it up" not in request.instructions:
        return ModelResponse("0", usage=usage)
    call = ToolCall("1", "count_stock", {"item": re.search(r"many (\w+)s", last.text)[1]})
    return ModelResponse(tool_calls=[call], usage=usage)


def summary(report: EvaluationReport) -> str:
    def passed(name: str) -> str:
        return f"{sum(case.assertions[name].value for case in report.cases)}/{len(dataset.cases)}"

    costs = [case.metrics.get("cost") for case in report.cases]
    cost = "unknown" if None in costs or report.failures else f"${sum(costs):.4f}"
    return (
        f"{report.name}: answers {passed('EqualsExpected')}, "
        f"tool use {passed('LookedItUp')}, cost {cost}"
    )


async def main(model: str | None) -> None:
    script = contextlib.nullcontext(ScriptedClient(scripted_model, repeat=True))
    async with open_client(model) if model else script as client:
        before, after = [await evaluate(prompt, client) for prompt in PROMPTS]
    after.print(baseline=before, include_durations=False)
    print(summary(before), summary(after), f"({model or 'scripted'})", sep="\n")


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
