"""Anthropic's turns, as messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from manymodal.core.notices import Notice
from manymodal.dialects.body import Fields
from manymodal.dialects.content import as_parts
from manymodal.dialects.history import History, Piece, Unseen, passage
from manymodal.dialects.messages.blocks import Block
from manymodal.dialects.reasoning import ReasoningOptions
from manymodal.dialects.toolbox import Toolbox

Placed = tuple[str, Block]

_TOOL_CHANGES = ("tool_addition", "tool_removal")


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(as_parts)]
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: ReasoningOptions = ReasoningOptions()

    @model_validator(mode="before")
    @classmethod
    def _may_only_set_the_effort(cls, data: Any) -> Any:
        sets_it = isinstance(data, dict) and data.get("output_config") and data.get("content") is None
        return data | {"content": []} if sets_it else data


def replay(system: list[Piece], turns: Sequence[Turn], toolbox: Toolbox) -> History:
    """This also makes the turns' changes to `toolbox`."""
    history = History()
    if any(system):
        history.add("system", system)
    preamble = len(history.drafts)
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        blocks: list[Placed] = []
        for place, block in enumerate(turn.content):
            where = f"messages[{index}].content[{place}]"
            if block.type in _TOOL_CHANGES:
                _change_tools(toolbox, block.as_sent, where)
            elif block.type != "compaction":
                blocks.append((where, block))
            elif isinstance(summary := block.as_sent.get("content"), str):  # it stands for all that came before it
                if blocks or len(history.drafts) > preamble:
                    history.notices.append(Notice("truncated", f"before {where}"))
                del blocks[:], history.drafts[preamble:]
                history.add("user", passage(summary, heading="[Summary of the conversation so far]"))
                changes = block.as_sent.get("tool_changes", [])
                for change in changes if isinstance(changes, list) else [changes]:
                    _change_tools(toolbox, change, where)
        is_cleared = turn.clear_at == "next_user_message" and index < last_user
        if is_cleared or (not blocks and (turn.content or turn.role == "system")):
            continue
        if turn.role == "assistant":
            _reply(history, blocks)
        else:
            _question(history, turn.role, blocks)
    return history


def _change_tools(toolbox: Toolbox, change: Any, where: str) -> None:
    tool = change.get("tool") if isinstance(change, dict) else None
    if isinstance(tool, dict) and tool.get("type") == "tool_definition":
        toolbox.add([tool.get("definition")], where)
    else:
        toolbox.offer(tool, where, offered=bool(tool) and change.get("type") == "tool_addition")


def _question(history: History, role: Literal["user", "system"], blocks: Sequence[Placed]) -> None:
    """Templates expect results straight after their calls, so those go first."""
    results = [(where, block) for where, block in blocks if block.type == "tool_result"]
    for where, block in results:
        block.add_result(history, where)
    pieces = [piece for where, block in blocks if block.type != "tool_result" for piece in block.pieces(where)]
    if pieces or not results:
        history.add(role, pieces)


def _reply(history: History, blocks: Sequence[Placed]) -> None:
    draft = history.reply(with_text=True)
    for where, block in blocks:
        if block.type == "tool_use":
            block.add_call(draft, where)
        elif block.type == "thinking" and (block.thinking or not block.signature):
            draft.thoughts.append(block.thinking)
        elif block.type in ("thinking", "redacted_thinking"):  # only its maker can read it
            draft.thoughts.append(Unseen("encrypted reasoning", where))
        else:
            draft.pieces += block.pieces(where)
            draft.has_spoken = True
