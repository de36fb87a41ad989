"""One output item of each kind: its JSON so far, and the events that open, extend and close it."""

import secrets
from abc import ABC, abstractmethod

from manymodal.dialects.custom_tools import as_input
from manymodal.dialects.reply import Json
from manymodal.dialects.toolbox import Origin

Update = tuple[str, Json]  # an event's type, less "response.", and its own fields


class OutputItem(ABC):
    prefix: str

    def __init__(self) -> None:
        self.id = ""
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def fields(self) -> Json: ...

    def json(self) -> Json:
        return {"id": self.id, **self.fields(), "status": self.status}

    def opened(self) -> list[Update]:
        return []

    def extended(self, text: str) -> list[Update]:
        self._pieces.append(text)
        return []

    @abstractmethod
    def closed(self) -> list[Update]: ...


class _WithPart(OutputItem):
    """The item is added with no content, and its one part after it."""

    kind: str
    _has_part = False

    @abstractmethod
    def _part(self) -> Json: ...

    def _content(self) -> list[Json]:
        return [self._part()] * self._has_part

    def opened(self) -> list[Update]:
        self._has_part = True
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def extended(self, text: str) -> list[Update]:
        super().extended(text)
        return [(f"{self.kind}.delta", {"content_index": 0, "delta": text})]

    def closed(self) -> list[Update]:
        return [
            (f"{self.kind}.done", {"content_index": 0, "text": self.text}),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]


class ReasoningItem(_WithPart):
    prefix, kind = "rs", "reasoning_text"

    def _part(self) -> Json:
        return {"type": self.kind, "text": self.text}

    def fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class MessageItem(_WithPart):
    prefix, kind = "msg", "output_text"

    def __init__(self) -> None:
        super().__init__()
        self.logprobs: list[Json] = []
        self.extra: Json = {}
        self._scores_sent = 0

    def _part(self) -> Json:
        return {"type": self.kind, "text": self.text, "annotations": [], "logprobs": list(self.logprobs)}

    def fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(), **self.extra}

    def extended(self, text: str) -> list[Update]:
        ((name, fields),) = super().extended(text)
        scores, self._scores_sent = self.logprobs[self._scores_sent :], len(self.logprobs)
        return [(name, fields | {"logprobs": scores})]

    def closed(self) -> list[Update]:
        (name, fields), part = super().closed()
        return [(name, fields | {"logprobs": self.logprobs}), part]


class FunctionCallItem(OutputItem):
    prefix = "fc"

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self._call = {"call_id": f"call_{secrets.token_hex(12)}", "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace

    def fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.text}

    def extended(self, text: str) -> list[Update]:
        super().extended(text)
        return [("function_call_arguments.delta", {"delta": text})]

    def closed(self) -> list[Update]:
        return [("function_call_arguments.done", {"name": self._call["name"], "arguments": self.text})]


class CustomCallItem(FunctionCallItem):
    """The model wraps its input in JSON, which can be taken off only at the end."""

    prefix = "ctc"
    _input = ""

    def fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._input}

    def extended(self, text: str) -> list[Update]:
        return OutputItem.extended(self, text)

    def closed(self) -> list[Update]:
        self._input = as_input(self.text)
        return [
            ("custom_tool_call_input.delta", {"delta": self._input}),
            ("custom_tool_call_input.done", {"input": self._input}),
        ]
