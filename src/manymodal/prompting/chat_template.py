"""A checkpoint's chat template, with what probes at load have found out about it."""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.request import Chat, Message, Role
from manymodal.parsing.calls.known import HARMONY
from manymodal.prompting.control_tokens import ControlTokens
from manymodal.prompting.discovery.markers import Markers
from manymodal.prompting.discovery.reasoning import find_reasoning_and_frame, reasoning_field
from manymodal.prompting.discovery.samples import ANSWER, ASKED, probe
from manymodal.prompting.discovery.switches import ReasoningSwitches
from manymodal.prompting.discovery.tool_support import call_shapes, find_tool_support
from manymodal.prompting.rendering import Renderer
from manymodal.prompting.tool_schemas import completed
from manymodal.prompting.turns import TurnRules, fit_turns

_RESERVED_VARIABLES = {"messages", *inspect.signature(render_jinja_template).parameters}


def _keeps(renderer: Renderer, *roles: Role, in_order: bool = True) -> bool:
    texts = [f"probe{index}text" for index in range(len(roles))]
    rendered = probe(renderer, Chat(tuple(Message(role, (text,)) for role, text in zip(roles, texts, strict=True))))
    places = [rendered.find(text) for text in texts]
    printed_a_list = "'type': 'text'" in rendered
    return -1 not in places and not printed_a_list and (places == sorted(places) or not in_order)


class ChatTemplate:
    """Templates fail, or drop turns in silence, on shapes they do not expect."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, Any],
        controls: ControlTokens,
        markers: Markers,
        *,
        takes_media: bool,
    ) -> None:
        self.source = sources.get("default") or next(iter(sources.values()))
        renderer = Renderer(self.source, sources.get("tool_use", self.source), special_tokens, controls)
        shapes = itertools.product((False, True), (takes_media, not takes_media))
        shaped = [renderer.shaped(needs_tool_list=listed, content_as_parts=parts) for listed, parts in shapes]
        renderer = next((one for one in shaped if _keeps(one, "user")), shaped[1])
        if not _keeps(renderer, "user", "assistant", "user"):
            with_field = renderer.shaped(needs_reasoning=True)
            renderer = with_field if _keeps(with_field, "user", "assistant", "user") else renderer
        if not _keeps(renderer, "system", "user", in_order=False):
            with_text = renderer.shaped(system_as_text=True)
            renderer = with_text if _keeps(with_text, "system", "user", in_order=False) else renderer
        self._rules = TurnRules(
            leading_system=_keeps(renderer, "system", "user", in_order=False),
            later_system=_keeps(renderer, "system", "system", "user", "system", "user", "assistant", "system", "user"),
            repeated_roles=_keeps(renderer, "user", "user", "assistant", "assistant", "user"),
            leading_assistant=_keeps(renderer, "assistant", "user"),
        )
        self._switches = ReasoningSwitches.of(renderer)
        self._default_variables: dict[str, Any] = {}

        with_calls = next(iter(call_shapes(renderer)), renderer)
        field = reasoning_field(with_calls)
        renderer, with_calls = (x.shaped(reasoning_field=field or "reasoning_content") for x in (renderer, with_calls))
        self.reasoning, self.frame = find_reasoning_and_frame(with_calls, markers)
        self.inline_reasoning = None if field else self.reasoning  # if it can be replayed only within a turn's text
        self._renderer, self.tool_support = find_tool_support(renderer, markers, self.reasoning, self.frame)
        if self.tool_support.syntax == HARMONY:  # whose reader reads every header itself
            self.frame = None

    @property
    def mentions_tools(self) -> bool:
        return "tool" in self._renderer.tool_source

    def set_defaults(self, variables: Mapping[str, Any]) -> None:
        """For the variables that a chat leaves unset."""
        if reserved := self._reserved_among(variables):
            raise LoadError(f"chat_template_kwargs cannot set '{reserved}'.")
        self._default_variables = self._switches.translate(variables)

    def render(self, chat: Chat) -> str:
        """The prompt with the client's text escaped, for `ControlTokens.encode`."""
        if reserved := self._reserved_among(chat.template_variables):
            raise InvalidRequest(f"chat_template_kwargs cannot set '{reserved}'.", "chat_template_kwargs")
        chat = replace(self._with_own_variables(chat), messages=tuple(fit_turns(chat.messages, self._rules)))
        try:
            return self._renderer.render(chat)
        except Exception as error:
            reason = self._renderer.controls.unescape(str(error))[:300]
            raise InvalidRequest(f"The model's chat template refused these messages: {reason}", "messages") from error

    def printable_tools(self, chat: Chat) -> tuple[Mapping[str, Any], ...]:
        """The chat's tools in a form that the template can print, or none. Some need every optional field."""
        asking = replace(self._with_own_variables(chat), messages=(ASKED,), ending="reply")
        if probe(self._renderer, asking):
            return chat.tools
        tools = tuple(map(completed, chat.tools))
        return tools if probe(self._renderer, replace(asking, tools=tools)) else ()

    def default_system(self, chat: Chat) -> str:
        """The text that a system message would replace. It may hold today's date."""
        bare = Chat((ASKED,), template_variables=self._with_own_variables(chat).template_variables)
        with_system = replace(bare, messages=(Message("system", (ANSWER,)), ASKED))
        before, found, after = probe(self._renderer, with_system).partition(ANSWER)
        rendered = probe(self._renderer, bare)
        is_in_its_place = found and rendered.startswith(before) and rendered.removeprefix(before).endswith(after)
        return rendered.removeprefix(before).removesuffix(after).strip() if is_in_its_place else ""

    def _with_own_variables(self, chat: Chat) -> Chat:
        variables = self._default_variables | self._switches.translate(chat.template_variables)
        return replace(chat, template_variables=variables)

    def _reserved_among(self, variables: Mapping[str, Any]) -> str | None:
        return min(variables.keys() & {*_RESERVED_VARIABLES, *self._renderer.special_tokens}, default=None)
