"""Generates `trio_agent/_engine/keywords.py` from the fields of `Options`.

Type checkers can check `**options` only against a `TypedDict` that is written out. After changing
an option, run `python -m tests.keywords`. A test fails if the file is out of date.
"""

import ast
import subprocess
from pathlib import Path

ENGINE = Path(__file__).parent.parent / "trio_agent/_engine"
DECIDE_THE_OUTPUT_TYPE = ("parse_output", "output_schema")
HEADER = '''"""An agent's options as keyword arguments, for type checkers.

Do not edit: `python -m tests.keywords` generates this file from `options.py`.
"""

from typing import TypedDict
'''


def annotations(path):
    """The annotated fields of each class in a file."""
    classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    return {
        cls.name: {
            node.target.id: ast.unparse(node.annotation).replace("Deps_contra", "Deps")
            for node in cls.body
            if isinstance(node, ast.AnnAssign)
        }
        for cls in classes
    }


def wanted():
    options = annotations(ENGINE / "options.py")["Options"]
    del options["id"], options["compiled"]
    rest = {name: options.pop(name) for name in DECIDE_THE_OUTPUT_TYPE}
    return {"CommonOptions": options, "AgentOptions": rest}


def main():
    module = ast.parse((ENGINE / "options.py").read_text())
    lines = [HEADER, *(ast.unparse(n) for n in module.body if isinstance(n, ast.ImportFrom))]
    lines.append("from .options import Handoffs, Limits, OutputValidator, PerTurn, RetryPolicy")
    for (name, fields), base, doc in zip(
        wanted().items(),
        ("TypedDict, Generic[Deps]", "CommonOptions[Deps]"),
        (
            "The options that do not decide the type of the output.",
            "Every option of an `Agent`. Each is described under the field of its name there.",
        ),
        strict=True,
    ):
        lines += [f"class {name}({base}, total=False):", f'    """{doc}"""']
        lines += [f"    {field}: {kind}" for field, kind in fields.items()]
    (path := ENGINE / "keywords.py").write_text("\n".join(lines) + "\n")
    subprocess.run(["ruff", "check", "--quiet", "--fix-only", path], check=True)
    subprocess.run(["ruff", "format", "--quiet", path], check=True)


if __name__ == "__main__":
    main()
