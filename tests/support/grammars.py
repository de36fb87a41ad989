"""Asks llguidance what a grammar allows, byte by byte, with no model."""

import copy
import json

from llguidance import LLMatcher, LLTokenizer

from manymodal.constraints.schema import narrow

_BYTES = LLTokenizer("byte")


def narrowed(schema):
    narrow(schema := copy.deepcopy(schema))
    return schema


def allowed_texts(grammar, texts):
    matcher = LLMatcher(_BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def allows(text):
        own, ids = matcher.deep_copy(), list(text.encode())
        return own.try_consume_tokens(ids) == len(ids) and own.is_accepting()

    return list(filter(allows, texts))


def allowed_values(schema, values):
    grammar = json.dumps({"grammars": [{"json_schema": narrowed(schema)}]})
    texts = [json.dumps(value, ensure_ascii=False) for value in values]
    return list(map(json.loads, allowed_texts(grammar, texts)))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}
