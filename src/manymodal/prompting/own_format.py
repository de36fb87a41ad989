"""For families whose chat format is in their makers' code rather than in a template."""

from manymodal.core.errors import Unsupported
from manymodal.core.request import Chat


def refuse_template_features(chat: Chat) -> None:
    if chat.ending == "none":
        raise Unsupported("This model's chat format always opens the reply.", "add_generation_prompt")
