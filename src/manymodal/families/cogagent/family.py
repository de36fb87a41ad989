"""CogAgent: a screenshot and a task go in, and the next action comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.prompt import MediaSpan, Position, Prompt
from manymodal.core.request import Chat, ImagePart, Message
from manymodal.families.chat import Family, ModelOptions
from manymodal.families.cogagent.actions import ACTION_LINE, OPERATION_LINE, read_gui_reply
from manymodal.families.cogagent.config import read_config
from manymodal.families.cogagent.decoder import ChatGlm
from manymodal.families.cogagent.encoder import MERGE, CogAgentEncoder
from manymodal.layers.model import Architecture, MediaEncoder
from manymodal.layers.vit import missing_activation
from manymodal.media.images import decoded_image, normalised, pixels_of
from manymodal.parsing.grounding import Size
from manymodal.prompting.own_format import refuse_template_features
from manymodal.tokenizing.tiktoken_file import load_tiktoken, split_pattern
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.store import Weights

_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LAYOUTS = (
    "Action-Operation-Sensitive",
    "Status-Plan-Action-Operation",
    "Status-Action-Operation-Sensitive",
    "Status-Action-Operation",
    "Action-Operation",
    "Status-Plan-Action-Operation-Sensitive",
)
# The first of each is the default.
_CHOICES = {"platform": ("Mac", "WIN", "Mobile"), "format": tuple(f"(Answer in {name} format.)" for name in _LAYOUTS)}


class CogAgentOptions(ModelOptions):
    # Which of the two the model was trained with is not known: see docs/models.md.
    image_positions: Literal["consecutive", "shared"] = "consecutive"


def _task(message: Message) -> str:
    return " ".join(part for part in message.parts if isinstance(part, str))


def _chosen(chat: Chat, name: str) -> str:
    value = chat.family_fields.get(name, _CHOICES[name][0])
    if value not in _CHOICES[name]:
        raise InvalidRequest(f"{name} must be one of: {', '.join(_CHOICES[name])}", name)
    return value


def _history(earlier: Sequence[Message], task: str) -> tuple[list[str], int]:
    """The steps so far, and how many messages say something that the query has no place for."""
    steps, unused = [], 0
    for index, message in enumerate(earlier):
        operation, action = OPERATION_LINE.search(message.text), ACTION_LINE.search(message.text)
        if message.role != "assistant" or not (operation or action):
            unused += not (message.role == "user" and _task(message) in (task, ""))
        elif operation and action:
            steps.append(f"{operation[1]}\t{action[1]}")
        else:
            reason = f"messages[{index}] needs both an 'Action:' and a 'Grounded Operation:' line to be a step."
            raise InvalidRequest(reason, f"messages[{index}]")
    return steps, unused


def _query(chat: Chat) -> tuple[str, int]:
    task = _task(chat.messages[-1])
    if task.startswith("Task: "):  # the makers' own client sends the finished query
        for name in chat.family_fields:
            if _chosen(chat, name) not in task:
                raise InvalidRequest(
                    f"A query that starts with 'Task: ' is used as it is, so {name} cannot change it.", name
                )
        return task, len(chat.messages) - 1
    steps, unused = _history(chat.messages[:-1], task)
    history = "".join(f"\n{index}. {step}" for index, step in enumerate(steps))
    platform, layout = _chosen(chat, "platform"), _chosen(chat, "format")
    return f"Task: {task}\nHistory steps: {history}\n(Platform: {platform})\n{layout}\n", unused


def _shared_positions(length: int, span: MediaSpan) -> list[Position]:
    """Every patch between the two markers has the same position."""
    first_patch, patches = span.start + 1, span.length - 2
    places = (index - min(max(index - first_patch, 0), patches - 1) for index in range(length))
    return [(place, place, place) for place in places]


class CogAgentFamily(Family):
    input_kinds = ("text", "image")
    takes_pages = False  # its one picture is the screenshot
    runs_on_vllm = False
    auto_model_class = None
    options_class = CogAgentOptions
    request_fields = ("platform", "format")

    def read_config(self) -> Any:
        return read_config(self.checkpoint.config)

    def load_tokenizer(self) -> Tokenizer:
        added = self.checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder", {})

        def specials(first: int) -> list[str]:
            if not added or sorted(map(int, added)) != list(range(first, first + len(added))):
                raise LoadError(f"tokenizer_config.json must list the special tokens, numbered on from {first}.")
            return [added[str(first + index)]["content"] for index in range(len(added))]

        return load_tiktoken(
            self.checkpoint.folder / "tokenizer.model", split_pattern(r"\p{N}{1,3}"), specials, nfc=False
        )

    def template_sources(self) -> dict[str, str]:
        return {}

    def with_tools_shown(self, chat: Chat) -> Chat:
        """The query has a place only for the task, so all the text goes there, with the last screenshot."""
        shown = super().with_tools_shown(chat).messages
        texts = [m.text for m in sorted(shown, key=lambda message: message.role == "system") if m.text]
        # Earlier screenshots stay in messages of their own, to be counted as dropped.
        earlier = [Message("assistant", (image,)) for image in chat.images[:-1]]
        return replace(chat, messages=(*earlier, Message("user", ("\n\n".join(texts), *chat.images[-1:]))), tools=())

    def build_chat(self, chat: Chat) -> Prompt:
        refuse_template_features(chat)
        last, where = chat.messages[-1], f"messages[{len(chat.messages) - 1}]"
        if last.role != "user" or len(last.media) != 1:
            raise InvalidRequest(f"{where} must be a user message with the task and exactly one screenshot.", where)
        query, unused = _query(chat)
        token, encode = self.controls.id_of, self.controls.encode_as_text
        head = [token("[gMASK]"), token("<sop>"), token("<|user|>"), *encode("\n")]
        span, size = self._screenshot(chat.images[-1], len(head))
        image = [token("<|begin_of_image|>"), *[token("<|endoftext|>")] * (span.length - 2), token("<|end_of_image|>")]
        ids = [*head, *image, *encode(query), token("<|assistant|>")]
        prompt = Prompt(ids, [span], opens_reply=True, picture_size=size, dropped_turns=unused)
        if self.options.image_positions == "shared":
            return replace(prompt, positions=_shared_positions(len(ids), span))
        return prompt

    def _screenshot(self, part: ImagePart, start: int) -> tuple[MediaSpan, Size]:
        vision = self.config.vision_config

        def prepare(data: bytes) -> tuple[list[Tensor], Size]:
            # Twice the side, since the shorter one is stretched to it too.
            with decoded_image(data, part.where, (2 * vision.image_size) ** 2) as (image, size):
                return [pixels_of(image.resize((vision.image_size,) * 2, Image.Resampling.BICUBIC))], size

        picture = self.media.load([part.url], part.where, None, prepare)
        length = (vision.image_size // vision.patch_size // MERGE) ** 2 + 2
        return MediaSpan(start, length, picture.key, picture.tensors[0]), picture.facts

    def read_grounding(self, text: str, picture_size: Size, prompt: Prompt) -> Mapping[str, Any] | None:
        return read_gui_reply(text, picture_size)

    def own_architecture(self) -> Architecture:
        return ChatGlm(self.config)

    def missing_encoder_feature(self) -> str | None:
        return missing_activation(self.config.vision_config.hidden_act)

    def load_encoder(self, weights: Weights, backend: Backend) -> MediaEncoder:
        encoder = CogAgentEncoder(self.config, weights.under("transformer.vision"), backend)
        return lambda pixels: encoder(normalised(pixels, _MEAN, _DEVIATION))

    def largest_media(self) -> Tensor:
        side = self.config.vision_config.image_size
        return torch.zeros(3, side, side, dtype=torch.uint8)
