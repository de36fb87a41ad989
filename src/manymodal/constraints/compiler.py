"""Chooses the grammar that a request's tools and output format call for."""

from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

from manymodal.constraints import grammar
from manymodal.constraints.cache import Grammar, GrammarCache
from manymodal.constraints.guide import Rules
from manymodal.core.errors import InvalidRequest
from manymodal.core.options import OutputFormat
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import Chat, Request, tool_name
from manymodal.parsing.calls.syntax import CallSyntax
from manymodal.tokenizing.tokenizer import Tokenizer

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int, hidden_ids: Set[int]) -> None:
        self.grammars = GrammarCache(tokenizer, size, hidden_ids)

    def compile(
        self, request: Request, structure: ReplyStructure, syntax: CallSyntax, budget: int | None
    ) -> Rules | None:
        chat, answer = request.input, request.options.output_format
        compiled, ends_after_calls = None, False
        if isinstance(chat, Chat) and structure.calls_enforced:
            compiled = self._for_calls(chat, structure, syntax, answer)
            ends_after_calls = chat.tool_choice.mode == "required" or bool(answer and answer.kind == "json")
        elif answer:
            compiled = self.grammars.checked(partial(grammar.format_grammar, answer), answer.param, answer.param)
        elif isinstance(chat, Chat) and chat.involves_tools and chat.tool_choice.mode == "none":
            compiled = self.grammars.checked(partial(grammar.no_calls_grammar, syntax), "tool_choice", "tool_choice")
        if compiled is None and (budget is None or structure.reasoning == "none"):
            return None
        return Rules(self.grammars.vocabulary(), structure, compiled, budget, ends_after_calls)

    def from_json(self, described: Mapping[str, Any]) -> Rules:
        """Rules that another process has compiled and found sound."""
        source, structure = described["grammar"], ReplyStructure(**described["structure"])
        compiled = self.grammars.trusted(source) if source else None
        return Rules(
            self.grammars.vocabulary(),
            structure,
            compiled,
            described["reasoning_budget"],
            described["ends_after_calls"],
        )

    def _for_calls(
        self, chat: Chat, structure: ReplyStructure, syntax: CallSyntax, answer: OutputFormat | None
    ) -> Grammar:
        forced, param = chat.tool_choice.mode == "required", chat.tools_param
        writers: dict[str, Callable[[], str]] = {}
        for tool in chat.tools:
            if (name := tool_name(tool)) in structure.tools:
                schema = tool["function"].get("parameters") or _NO_ARGUMENTS
                # Qwen's plugins list their parameters in a form of their own.
                enforced = (forced or tool["function"].get("strict")) and isinstance(schema, dict)
                writers[name] = partial(grammar.arguments_grammar, schema if enforced else _ANY_OBJECT)

        def write() -> str:
            arguments = {name: writer() for name, writer in writers.items()}
            parallel = not structure.one_call
            if forced:
                return grammar.calls_grammar(syntax, arguments, parallel=parallel, otherwise="nothing")
            return grammar.calls_grammar(syntax, arguments, parallel=parallel, otherwise=answer or "text")

        try:
            return self.grammars.checked(write, "The tools", param)
        except InvalidRequest:  # find the part at fault
            if answer:
                self.grammars.checked(partial(grammar.format_grammar, answer), answer.param, answer.param)
            for name, writer in writers.items():
                self.grammars.checked(writer, f"The parameters of the tool '{name[:100]}'", param)
            raise
