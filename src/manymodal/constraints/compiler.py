"""Chooses the grammar that a request's tools and output format call for."""

import time
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any

from manymodal.constraints import grammar
from manymodal.constraints.cache import Grammar, GrammarCache
from manymodal.constraints.guide import Rules
from manymodal.constraints.lenient import enforceable_part
from manymodal.core.call_syntax import CallSyntax
from manymodal.core.errors import InvalidRequest
from manymodal.core.notices import Notice
from manymodal.core.options import OutputFormat
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import Chat, Request, tool_name
from manymodal.tokenizing.tokenizer import Tokenizer

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_LOOSENING_SECONDS = 20  # for all of a request's schemas


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int, hidden_ids: Set[int]) -> None:
        self.grammars = GrammarCache(tokenizer, size, hidden_ids)

    def compile(
        self, request: Request, structure: ReplyStructure, syntax: CallSyntax
    ) -> tuple[Rules | None, list[Notice]]:
        """The notices name what a schema that is not strict leaves to the model."""
        chat, answer, budget = request.input, request.options.output_format, request.options.reasoning_budget
        checked, notices = self.grammars.checked, list[Notice]()
        compiled, after_budget, ends_after_calls = None, None, False
        if answer and answer.kind == "json" and not answer.strict:
            schema, left_out = enforceable_part(answer.definition, self.grammars)
            notices += [Notice("unenforced", f"{answer.param}: {keyword}") for keyword in left_out]
            answer = replace(answer, definition=schema)
        if isinstance(chat, Chat) and structure.calls_enforced:
            compiled = self._for_calls(chat, structure, syntax, answer, notices)
            ends_after_calls = structure.calls_required or bool(answer and answer.kind == "json")
        elif answer:
            compiled = checked(partial(grammar.answer_grammar, answer, structure), answer.param, answer.param)
        elif isinstance(chat, Chat) and chat.involves_tools and chat.tool_choice.mode == "none":
            names = sorted({*map(tool_name, chat.tools), *(call.name for m in chat.messages for call in m.tool_calls)})
            compiled = checked(
                partial(grammar.no_calls_grammar, syntax, names or ["tool"]), "tool_choice", "tool_choice"
            )
        if compiled is None and (budget is None or structure.reasoning in ("none", "closed")):
            return None, notices
        if compiled is None and syntax.layout == "harmony":
            after_budget = checked(
                partial(grammar.without_grammar, structure.markers.opener), "The budget", "reasoning"
            )
        return Rules(self.grammars.vocabulary(), structure, compiled, budget, ends_after_calls, after_budget), notices

    def _for_calls(
        self,
        chat: Chat,
        structure: ReplyStructure,
        syntax: CallSyntax,
        answer: OutputFormat | None,
        notices: list[Notice],
    ) -> Grammar:
        checked, param, deadline = self.grammars.checked, chat.tools_param, time.monotonic() + _LOOSENING_SECONDS
        strict = {tool_name(tool) for tool in chat.tools if tool["function"].get("strict")}
        schemas: dict[str, Mapping[str, Any]] = {}
        for name, given in structure.tools.items():
            schemas[name] = schema = given or _NO_ARGUMENTS
            # Qwen's plugins list their parameters in a form of their own.
            if not isinstance(schema, dict) or not (name in strict or structure.calls_required):
                schemas[name] = _ANY_OBJECT
            elif name not in strict:
                schemas[name], left_out = enforceable_part(_ANY_OBJECT | schema, self.grammars, deadline)
                notices += [Notice("unenforced", f"{name}: {keyword}") for keyword in left_out]
            elif syntax.pairs:  # whose grammar takes for granted that llguidance could enforce the schema
                checked(partial(grammar.json_arguments_grammar, schema), _parameters_of(name), param)

        write = partial(grammar.calls_grammar, structure, schemas, answer)
        try:
            return checked(write, "The tools", param)
        except InvalidRequest:  # find the part at fault
            if answer:
                checked(partial(grammar.format_grammar, answer), answer.param, answer.param)
            if not (loosened := self._loosen_or_refuse(schemas, strict, syntax, param)):
                raise
        notices += [Notice("unenforced", f"{name}: *") for name in loosened]
        return checked(write, "The tools", param)

    def _loosen_or_refuse(
        self, schemas: dict[str, Mapping[str, Any]], strict: Set[str], syntax: CallSyntax, param: str
    ) -> list[str]:
        """A tool that is not strict may still have a shape that this syntax cannot express."""
        loosened = []
        for name, schema in schemas.items():
            try:
                self.grammars.checked(partial(grammar.arguments_grammar, schema, syntax), _parameters_of(name), param)
            except InvalidRequest:
                if name in strict:
                    raise
                schemas[name] = _ANY_OBJECT
                loosened.append(name)
        return loosened


def _parameters_of(name: str) -> str:
    return f"The parameters of the tool '{name[:100]}'"
