"""Refuses an adapter, a tokenizer or a chat template that a model's family would not honour."""

import copy
from contextlib import suppress

from manymodal.config.settings import ModelEntry
from manymodal.core.errors import LoadError, Unsupported
from manymodal.core.request import Chat, Message
from manymodal.families.base import AnyFamily
from manymodal.families.chat import Family


def check_overrides(family: AnyFamily, entry: ModelEntry) -> None:
    if family.checkpoint.adapter and isinstance(family, Family):
        _check_adapter(family, entry)
    if entry.tokenizer and (size := family.tokenizer.pretrained.vocab_size) > family.vocabulary:
        raise LoadError(f"The tokenizer {entry.tokenizer} has {size} tokens, but the model has {family.vocabulary}.")
    if entry.chat_template:
        _check_template(family)
    if entry.chat_template_kwargs and not (isinstance(family, Family) and family.template):
        raise LoadError("It has no chat template to take variables. Leave chat_template_kwargs out.")


def _check_adapter(family: Family, entry: ModelEntry) -> None:
    if entry.engine == "vllm" or entry.tensor_parallel_size > 1:
        raise LoadError("It has a LoRA adapter, which the vllm engine is not given. Use --engine auto on one GPU.")
    if not type(family).load_reference.__module__.startswith("manymodal."):
        raise LoadError("It has a LoRA adapter, and its plugin loads the weights by itself, without that.")
    family.runs_on_vllm = False


def _check_template(family: AnyFamily) -> None:
    if not isinstance(family, Family):
        if not family.takes_given_template:
            raise LoadError("It is not a chat model, so it takes no chat template. Leave --chat-template out.")
    elif not family.template or _chats_without_template(family):
        raise LoadError("Its chat format is fixed, and comes from no template. Leave --chat-template out.")


def _chats_without_template(family: Family) -> bool:
    """As a plugin does that writes its prompts by itself."""
    bare = copy.copy(family)
    bare.template = None
    with suppress(Unsupported):
        bare.build_chat(Chat((Message("user", ("Hello",)),)))
        return True
    return False
