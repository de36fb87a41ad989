"""Whisper's control tokens, and the prompts that are made of them."""

from collections.abc import Sequence

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.tokenizing.tokenizer import Tokenizer

_ISO_CODES = {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl"}  # where Whisper spells one otherwise


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, *, multilingual: bool) -> None:
        self._ids = {token.content: token_id for token_id, token in tokenizer.added.items()}
        self.multilingual = multilingual
        self.end, self.start = self._id_of("endoftext"), self._id_of("startoftranscript")
        self.no_speech = self._id_of("nospeech" if "<|nospeech|>" in self._ids else "nocaptions")
        self.first_timestamp = self._id_of("notimestamps") + 1
        self._previous = self._id_of("startofprev")
        self._tasks = {"transcription": self._id_of("transcribe"), "translation": self._id_of("translate")}
        known = [code for code in LANGUAGES if f"<|{code}|>" in self._ids] if multilingual else []
        self.languages = {self._id_of(code): code for code in known}

    def _id_of(self, name: str) -> int:
        if f"<|{name}|>" not in self._ids:
            raise LoadError(f"The tokenizer lacks the token <|{name}|>.")
        return self._ids[f"<|{name}|>"]

    def language_codes(self, language: str | None, candidates: Sequence[str]) -> list[str]:
        """The languages that the clip may be in."""
        if (language or "").strip().lower() not in ("", "auto"):
            return [self._code(language or "", "language")]
        codes = dict.fromkeys(self._code(candidate, "languages") for candidate in candidates)
        return list(codes or self.languages.values()) or ["en"]

    def _code(self, asked: str, param: str) -> str:
        """From a code, a tag such as en-US, or an English name."""
        name = asked.strip().lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        code = _ISO_CODES.get(code, code)
        if not self.multilingual and code != "en":
            raise InvalidRequest(f"This model knows only English, so language cannot be '{name[:40]}'.", param)
        if self.multilingual and code not in self.languages.values():
            known = ", ".join(sorted(self.languages.values()))
            raise InvalidRequest(f"This model does not know the language '{name[:40]}'. It knows: {known}.", param)
        return code

    def opening(self, context: Sequence[int], language: str, task: str) -> tuple[list[int], int]:
        """The decoder's prompt, and where in it the transcript starts."""
        before = [self._previous, *context] if context else []
        orders = [self._id_of(language), self._tasks[task]] if self.multilingual else []
        return [*before, self.start, *orders], len(before)
