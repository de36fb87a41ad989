"""For families whose chat format is in their makers' code rather than in a template."""

from manymodal.core.errors import Unsupported
from manymodal.core.request import Chat


def refuse_template_features(chat: Chat, *, takes_tools: bool = False) -> None:
    if chat.tools and not takes_tools:
        raise Unsupported("This model's chat format has no place for tools.", chat.tools_param)
    if chat.ending == "none":
        raise Unsupported("This model's chat format always opens the reply.", "add_generation_prompt")
