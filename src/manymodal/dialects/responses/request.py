"""The body of POST /v1/responses."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from manymodal.core.errors import InvalidRequest
from manymodal.core.request import Chat, Request
from manymodal.dialects.body import Fields, Items
from manymodal.dialects.formats import ResponseFormat
from manymodal.dialects.generation import MAX_ALTERNATIVES, SamplingBody
from manymodal.dialects.reasoning import ReasoningOptions, reasoning_controls
from manymodal.dialects.responses.items import Item, as_items
from manymodal.dialects.responses.replay import replay
from manymodal.dialects.responses.settings import Settings
from manymodal.dialects.token_limit import TokenLimit
from manymodal.dialects.toolbox import Toolbox
from manymodal.dialects.tools import check_size, openai_tool_choice


class TextOptions(Fields):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class Reasoning(ReasoningOptions):
    context: str = "auto"


class CacheOptions(Fields):
    prewarm: bool = False


@dataclass(frozen=True)
class Exchange:
    """A translated request, and what its reply needs to know of it."""

    request: Request
    toolbox: Toolbox
    conversation: list[Item]


class ResponsesBody(SamplingBody):
    input: Annotated[Items[Item], BeforeValidator(as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenLimit = Field(None, ge=1)
    tools: Items[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = CacheOptions()
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    metadata: dict[str, str] = Field({}, max_length=64)

    def translate(self, earlier: list[Item]) -> Exchange:
        check_size(self.tools, "tools")  # as they were sent, since the reply repeats them
        check_size(self.tool_choice, "tool_choice")
        placed = [("previous_response_id", item) for item in earlier]
        placed += [(f"input[{index}]", item) for index, item in enumerate(self.input)]
        if not placed:
            raise InvalidRequest("input must be a string, or a list of at least one item.", "input")
        settings = Settings(toolbox := Toolbox(self.tools), self.reasoning.effort, self.text.format)
        for where, item in placed:
            settings.update(item, where)
        budget, variables = reasoning_controls(settings.effort, self.thinking_token_budget, self.chat_template_kwargs)
        history = replay(self.instructions, placed, toolbox)
        if self.reasoning.context == "current_turn":
            history.forget_earlier_thoughts()
        choice = openai_tool_choice(
            toolbox.functions, self.tool_choice, toolbox.shown_name, parallel=self.parallel_tool_calls
        )
        chat = Chat(
            history.messages(),
            toolbox.functions,
            template_variables=variables,
            tool_choice=choice,
            truncate=self.truncation == "auto",
            notices=(*history.notices, *toolbox.notices),
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self._options(
            max_tokens=0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            logprobs=self.top_logprobs if scored else None,
            output_format=settings.format.translate("text.format"),
            reasoning_budget=budget,
        )
        options = replace(options, streamed=False)  # a stream's last event repeats the whole reply
        return Exchange(Request(chat, options), toolbox, earlier + self.input)
