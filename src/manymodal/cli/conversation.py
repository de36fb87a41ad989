"""A conversation with one of a daemon's models, whose replies are printed as they come."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from manymodal.cli.attachments import Attachment
from manymodal.cli.client import Client, Json
from manymodal.cli.terminal import CommandError, harmless, note


def _chats(model: Json) -> bool:
    return model.get("task") in ("chat", None)


def _lacks(model: Json, kinds: Iterable[str]) -> list[str]:
    """A model whose config the daemon could not read gets the benefit of the doubt."""
    return [kind for kind in sorted(kinds) if kind not in (model.get("input_modalities") or [kind])]


def _as_default(model: Json) -> tuple[bool, bool]:
    """A base model comes last. It is not ruled out, since some take a message that has an image in it."""
    return model.get("chats_about_text") is False, not model.get("task")


def choose_model(models: list[Json], name: str | None, kinds: set[str]) -> str:
    """The named model if it can chat about these kinds of input. Without a name, the first that can."""
    able = [m["id"] for m in sorted(models, key=_as_default) if _chats(m) and not _lacks(m, kinds)]
    if name is None:
        if not able:
            raise CommandError(f"No model here can chat about {' and '.join(sorted(kinds)) or 'text'} input.")
        return able[0]
    model = next((model for model in models if name in (model["id"], *model.get("aliases", ()))), None)
    if model is None:
        raise CommandError(f"The model '{name}' is not served here. These are: {', '.join(m['id'] for m in models)}.")
    if model["id"] not in able:
        fault = f"cannot take {' or '.join(_lacks(model, kinds))} input" if _chats(model) else "cannot chat"
        raise CommandError(f"{name} {fault}. " + (f"These can: {', '.join(able)}." if able else "No model here can."))
    return name


class _Reply:
    """The answer goes to standard output, and the reasoning to standard error."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self._held = ""  # a carriage return, until it is known whether a newline follows

    def show(self, choices: Iterator[Json]) -> str | None:
        """Gives the finish reason."""
        reason = None
        try:
            for choice in choices:
                if thought := choice["delta"].get("reasoning_content"):
                    self.reasoning += thought
                    note(thought, nl=False)
                if text := choice["delta"].get("content"):
                    self._write(text)
                reason = choice["finish_reason"]
        finally:
            if self.text and not self.text.endswith("\n"):
                print(flush=True)
            elif self.reasoning and not self.text:
                note("")
        return reason

    def _write(self, text: str) -> None:
        if self.reasoning and not self.text:
            note("\n")
        self.text += text
        pending = (self._held + text).replace("\r\n", "\n")
        self._held = "\r" * pending.endswith("\r")
        sys.stdout.write(harmless(pending.removesuffix("\r")))
        sys.stdout.flush()


@dataclass
class Conversation:
    client: Client
    model: str
    system_prompt: str | None
    options: Json
    low_detail: bool
    attached: list[Attachment]  # to the next message
    _messages: list[Json] = field(default_factory=list)
    _kinds_sent: set[str] = field(default_factory=set)

    @property
    def kinds(self) -> set[str]:
        return self._kinds_sent | {attachment.modality for attachment in self.attached}

    def clear(self) -> None:
        self.attached, self._messages, self._kinds_sent = [], [], set()

    def ask(self, text: str) -> None:
        """If no reply comes, nothing changes. One that is stopped or fails midway is kept as far as it got."""
        parts = [attachment.part(low_detail=self.low_detail) for attachment in self.attached]
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        body = {"model": self.model, "messages": [*system, *self._messages, question], **self.options}
        reply, reason = _Reply(), None
        try:
            with self.client.chat(body) as (dropped, choices):
                if dropped:
                    note(f"The model does not see {dropped} of the earlier messages.")
                reason = reply.show(choices)
        finally:
            if reason or reply.text or reply.reasoning:
                thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
                self._messages += [question, {"role": "assistant", "content": reply.text, **thought}]
                self._kinds_sent, self.attached = self.kinds, []
        if reason == "length":
            note("The reply was cut short, by the token limit or a full context.")
