"""The official JSON Schema test suite, in each way that a schema can reach us."""

import json

import pytest

from trio_agent._schema.compile import compile_schema
from trio_agent._schema.dialect import DRAFT_7, DRAFT_2020
from trio_agent._schema.schema import Invalid

pytestmark = pytest.mark.corpus

DRAFTS = {"draft7": DRAFT_7, "draft2020-12": DRAFT_2020}
NEED_A_REMOTE_DOCUMENT = {
    "strict-tree schema, guards against misspelled properties",
    "tests for implementation dynamic anchor and reference link",
    "$ref and $dynamicAnchor are independent of order - $defs first",
    "$ref and $dynamicAnchor are independent of order - $ref first",
    "$ref to $dynamicRef finds detached $dynamicAnchor",
    "schema that uses custom metaschema with with no validation vocabulary",
    "ignore unrecognized optional vocabulary",
}
# Valid in both drafts, with different meanings: only `$schema` can tell.
UNDECIDABLE = {
    "ref overrides any sibling keywords",
    "$ref prevents a sibling $id from changing the base uri",
}


def groups(corpus, draft):
    for file in sorted((corpus / "json-schema-suite" / draft).glob("*.json")):
        yield from json.loads(file.read_text(encoding="utf-8"))


def local_groups(corpus, draft, declared):
    for group in groups(corpus, draft):
        schema, name = group["schema"], group["description"]
        if name in NEED_A_REMOTE_DOCUMENT:
            continue
        if draft == "draft7" and not declared and name in UNDECIDABLE:
            continue
        if isinstance(schema, dict):
            schema.pop("$schema", None)
            schema |= {"$schema": DRAFTS[draft]} if declared else {}
        yield group


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("draft", DRAFTS)
def test_every_local_case_gets_the_right_verdict_and_a_reason(corpus, draft, declared, nested):
    wrong, count = [], 0
    for group in local_groups(corpus, draft, declared):
        schema = group["schema"]
        if nested:
            # An $id keeps "#" pointing at the case's own root.
            inner = {"$id": "urn:case:root", **schema} if isinstance(schema, dict) else schema
            schema = {"type": "object", "properties": {"value": inner}}
        validate = compile_schema(schema).validate
        for case in group["tests"]:
            count += 1
            try:
                validate({"value": case["data"]} if nested else case["data"])
                verdict = True
            except Invalid as error:
                explained = ", got " in str(error) and "a match for the schema" not in str(error)
                verdict = False if explained else str(error)
            if verdict is not case["valid"]:
                wrong.append((group["description"], case["description"], verdict))
    assert wrong == []
    assert count > 890


def test_a_case_that_needs_a_remote_document_is_refused_at_definition(corpus):
    remote = [
        g for g in groups(corpus, "draft2020-12") if g["description"] in NEED_A_REMOTE_DOCUMENT
    ]
    assert len(remote) == len(NEED_A_REMOTE_DOCUMENT)
    for group in remote:
        with pytest.raises(ValueError, match="invalid JSON Schema"):
            compile_schema(group["schema"])
