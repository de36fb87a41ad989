"""A conversation's items, as messages. The reasoning, text and calls of one reply become one message."""

import json
from collections.abc import Sequence

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.dialects.built_in import BOOKKEEPING, outline
from manymodal.dialects.content import PixelBounds, translate_parts
from manymodal.dialects.custom_tools import as_arguments
from manymodal.dialects.history import History, Unseen, passage
from manymodal.dialects.responses.items import Item
from manymodal.dialects.toolbox import Toolbox

# Built-in tools whose call and result are two items, which the model reads as those of a function.
_PAIRED = ("computer", "local_shell", "shell", "apply_patch", "clock", "video_metadata", "video_read")
# Those that the provider ran within a reply, each with the field that holds its result, if the client asked for that.
_HOSTED = {"web_search_call": "results", "file_search_call": "results", "code_interpreter_call": "outputs"}
_SHOWN_AS_TEXT = (
    *_HOSTED,
    "image_generation_call",
    "tool_search_call",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "program",
    "program_output",
)
_REMINDERS = ("current_time_reminder", "reasoning_deadline")
_COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")
_SETTINGS = ("additional_tools", "tool_search_output", "configuration_update")
_UNBOUNDED = PixelBounds()


def replay(instructions: str | None, items: Sequence[tuple[str, Item]], toolbox: Toolbox) -> History:
    """Each item comes with its place."""
    history = History()
    if instructions:
        history.add("system", [instructions])
    for index, (where, item) in enumerate(items):
        if item.type in ("message", "agent_message"):
            _message(history, item, where)
        elif item.type == "reasoning":
            _reasoning(history, item, where)
        elif item.type in ("function_call", "custom_tool_call"):
            if not item.name:
                raise InvalidRequest(f"{where} is a call, and needs a 'name'.", where)
            arguments = as_arguments(item.input) if item.type == "custom_tool_call" else item.arguments
            history.reply().call(item.call_id, toolbox.shown_name(item.name, item.namespace), arguments)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            history.add("tool", translate_parts(item.output, f"{where}.output", _UNBOUNDED), item.call_id)
        elif item.type not in _SETTINGS:
            _built_in(history, item, where, is_last=index == len(items) - 1)
    return history


def _message(history: History, item: Item, where: str) -> None:
    role = "user" if item.type == "agent_message" else item.role  # Codex's agents write to each other
    if role is None or (item.role not in ("assistant", None) and item.content is None):
        raise InvalidRequest(f"{where} is a message, and needs a 'role' and 'content'.", where)
    if role == "assistant":
        draft = history.reply(with_text=True)
        said = translate_parts(item.content or [], f"{where}.content", _UNBOUNDED, draft.thoughts)
        draft.pieces += said
        draft.has_spoken |= bool(said)
        return
    pieces = translate_parts(item.content or [], f"{where}.content", _UNBOUNDED)
    if role != "user" and len(history.drafts) == 1 and history.drafts[0].role == "system":
        history.drafts[0].pieces += ["\n\n", *pieces]
    else:
        history.add("user" if role == "user" else "system", pieces)


def _reasoning(history: History, item: Item, where: str) -> None:
    if text := "\n\n".join(part.text for part in item.content or item.summary if part.text):
        history.reply(with_text=True).thoughts.append(text)
    elif item.encrypted_content:
        history.reply(with_text=True).thoughts.append(Unseen("encrypted reasoning", where))


def _built_in(history: History, item: Item, where: str, *, is_last: bool) -> None:
    fields, tool = item.as_sent, item.type.removesuffix("_output").removesuffix("_call")
    if tool in _PAIRED:
        if not isinstance(call_id := fields.get("call_id") or fields.get("id"), str):
            raise InvalidRequest(f"{where} is a call or its result, and needs a 'call_id'.", where)
        if item.type.endswith("_output"):
            history.add("tool", outline(fields, where, shows_media=True) or ["Done."], call_id)
        else:
            arguments = {key: value for key, value in fields.items() if key not in BOOKKEEPING and key != "status"}
            history.reply().call(call_id, tool, json.dumps(arguments, ensure_ascii=False))
    elif item.type in _SHOWN_AS_TEXT:
        is_picture = item.type == "image_generation_call"
        lines = outline({**fields, "result": None} if is_picture else fields, where, shows_media=False)
        # Even where a web search gives snippets, the pages that the reply drew on are not there.
        if is_picture or item.type == "web_search_call" or (item.type in _HOSTED and _HOSTED[item.type] not in fields):
            lines.append(Unseen("the image" if is_picture else "what it found", where))
        history.reply().pieces += passage(*lines, heading=f"[{item.type}]")
    elif item.type in _REMINDERS:
        history.add("system", outline(fields, where, shows_media=False))
    elif item.type in _COMPACTIONS:
        history.add("user", [Unseen("an encrypted summary of the conversation before this point", where)])
    elif not is_last:
        history.reply().pieces += passage(Unseen(f"an item of type {item.type[:40]}", where))
    elif item.type == "compaction_trigger":
        raise Unsupported(f"{where}: this server does not compact. Ask for a summary in a message instead.", where)
    else:
        raise Unsupported(f"{where} has type '{item.type[:40]}', which this server cannot show a model.", where)
