"""Compiles a request's constraints, on the request's own thread, and keeps the recent ones."""

import re
import threading
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits

from manymodal.constraints import grammar, trial
from manymodal.constraints.guide import Grammar, Rules
from manymodal.constraints.vocabulary import Vocabulary
from manymodal.core.errors import InvalidRequest
from manymodal.core.request import Chat, OutputFormat, Request, tool_name
from manymodal.core.sampling import ReplyStructure
from manymodal.parsing.calls.syntax import CallSyntax
from manymodal.tokenizing.tokenizer import Tokenizer

_GRAMMARS_KEPT = 64
_LIMITS = LLParserLimits(verbose_errors=False)
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_QUOTED_SOURCE = re.compile(r"\n\s*\d+ \|.*|\n<non-verbose/>| Enable 'coerce_one_of'.*", re.DOTALL)


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int, hidden_ids: Set[int]) -> None:
        self._make_vocabulary = partial(Vocabulary, tokenizer, size, hidden_ids)
        self._vocabulary: Vocabulary | None = None
        self._recent: LRUCache[str, Grammar] = LRUCache(_GRAMMARS_KEPT)
        self._lock = threading.Lock()

    def prepare(self) -> Vocabulary:
        with self._lock:
            self._vocabulary = self._vocabulary or self._make_vocabulary()
            return self._vocabulary

    def compile(
        self, request: Request, structure: ReplyStructure, syntax: CallSyntax, budget: int | None
    ) -> Rules | None:
        chat, answer = request.input, request.options.output_format
        compiled, ends_after_calls = None, False
        if isinstance(chat, Chat) and structure.calls_enforced:
            compiled = self._for_calls(chat, structure, syntax, answer)
            ends_after_calls = chat.tool_choice.mode == "required" or bool(answer and answer.kind == "json")
        elif answer:
            compiled = self._checked(partial(grammar.format_grammar, answer), answer.param, answer.param)
        elif isinstance(chat, Chat) and chat.involves_tools and chat.tool_choice.mode == "none":
            compiled = self._checked(partial(grammar.no_calls_grammar, syntax), "tool_choice", "tool_choice")
        if compiled is None and (budget is None or structure.reasoning == "none"):
            return None
        return Rules(self.prepare(), structure, compiled, budget, ends_after_calls)

    def from_json(self, described: Mapping[str, Any]) -> Rules:
        """Rules that another process has compiled and found sound."""
        source, structure = described["grammar"], ReplyStructure(**described["structure"])
        compiled = (self._recent.get(source) or self._compiled(source)) if source else None
        return Rules(self.prepare(), structure, compiled, described["reasoning_budget"], described["ends_after_calls"])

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
            return self._checked(write, "The tools", param)
        except InvalidRequest:  # find the part at fault
            if answer:
                self._checked(partial(grammar.format_grammar, answer), answer.param, answer.param)
            for name, writer in writers.items():
                self._checked(writer, f"The parameters of the tool '{name[:100]}'", param)
            raise

    def _checked(self, write: Callable[[], str], subject: str, param: str) -> Grammar:
        try:
            source = write()
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{subject} cannot be enforced: {str(error)[:400]}", param) from None
        with self._lock:
            if known := self._recent.get(source):
                return known
        if not trial.survives(source):
            raise InvalidRequest(f"{subject} cannot be enforced: it is too large or too deeply nested.", param)
        compiled = self._compiled(source)
        if compiled.matcher.is_error():
            reason = " ".join(_QUOTED_SOURCE.sub("", compiled.matcher.get_error()).split())
            reason = reason.replace("NoExtensionBias", "no text satisfies it")
            raise InvalidRequest(f"{subject} cannot be enforced: {reason[:400]}", param)
        return compiled

    def _compiled(self, source: str) -> Grammar:
        matcher = LLMatcher(self.prepare().compiled, source, log_level=0, limits=_LIMITS)  # releases the GIL
        matcher.compute_bitmask()  # the dearest mask, and the first to show a grammar that leads nowhere
        compiled = Grammar(source, matcher)
        if not matcher.is_error():
            with self._lock:
                self._recent[source] = compiled
        return compiled
