"""A JSON object between <tool_call> tags: the syntax of Qwen2.5, Qwen3 and the fallback prompt."""

import json

from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.syntax import CallSyntax, dump_arguments, load_object
from manymodal.parsing.calls.transcript import Transcript

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _as_call(body: str, structure: ReplyStructure) -> tuple[str, str] | None:
    call = load_object(body) or {}
    name, arguments = call.pop("name", None), call.pop("arguments", call.pop("parameters", None))
    if isinstance(arguments, str):
        arguments = load_object(arguments or "{}")
    elif arguments is None and not call:  # other keys would be arguments in the wrong place
        arguments = {}
    if not (isinstance(name, str) and name in structure.tools and isinstance(arguments, dict)):
        return None
    text = dump_arguments(arguments)
    return None if text is None else (name, text)


class Tagged(CallSyntax):
    name = "tagged"
    opener = _OPEN
    tail = f"}}\n{_CLOSE}"
    separator = f"\n{_OPEN}"
    markers = (_OPEN, _CLOSE)

    def head(self, name: str) -> str:
        return f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '

    def read(self, text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
        if structure.formatted and (yield from self._read_formatted_answer(text, out)):
            return
        while (yield from text.until(_OPEN, sink=out.add_text)):
            start = text.at
            if structure.calls_enforced and (yield from self._read_enforced(text, out, structure)):
                yield from text.until(_CLOSE)
            elif call := (yield from self._read_whole(text, structure)):
                out.add_call(*call)
            elif structure.calls_enforced and text.cut_short:  # the start of a call that was never named
                return
            else:
                text.at = start
                out.add_text(_OPEN)
            if structure.one_call and out.calls:
                return

    def _read_whole(self, text: Scanner, structure: ReplyStructure) -> Step[tuple[str, str] | None]:
        yield from text.skip_space()
        body = yield from text.json_object()
        if body is None or not (call := _as_call(body, structure)):
            return None
        if not (yield from text.skip_space()):  # small models often end without the tag
            return None if text.cut_short else call
        return call if (yield from text.take(_CLOSE)) else None
