"""Reads a syntax for calls off the way that a template writes sample calls."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from manymodal.core.call_syntax import CALL_ID, FILLERS, INDEX, KEY, NAME, TYPE_WORD, CallSyntax, PairSyntax
from manymodal.core.events import CallArguments, CallStart, Usage
from manymodal.core.reply_structure import AnswerFrame, ReasoningMarkers, ReplyStructure
from manymodal.parsing.calls import harmony
from manymodal.parsing.calls.known import HARMONY
from manymodal.parsing.calls.reader import ReplyReader
from manymodal.parsing.lexemes import common_prefix, common_suffix, leading_space
from manymodal.prompting.discovery import samples
from manymodal.prompting.discovery.markers import Markers
from manymodal.prompting.discovery.reasoning import without_reasoning
from manymodal.prompting.discovery.samples import ANSWER, CALL_IDS, NAMES, TOOLS, after_question, calling
from manymodal.prompting.rendering import Renderer

# In alphabetical order, since some templates sort them.
_PAIRS: dict[str, Any] = {"probe_a": "probe_one", "probe_b": "probe_two", "probe_c": 7319, "probe_d": 7327}
_ONE_PAIR = {"probe_d": 7327}
_EVERY_TYPE = {"probe_a": "two words", "probe_b": True, "probe_c": [1.5, "x"], "probe_d": {"y": "z"}, "probe_e": "12"}
_EVERY_TYPE_SCHEMA = {"properties": {"probe_a": {"type": "string"}, "probe_b": {"type": "boolean"}}}
_EVERY_TYPE_SCHEMA["properties"] |= {"probe_c": {"type": "array"}, "probe_d": {"type": "object"}}
_EVERY_TYPE_SCHEMA["properties"] |= {"probe_e": {"type": "string"}}

_FIRST_SLOT = re.compile(f"[{NAME}{''.join(FILLERS)}]")
_STANDALONE_NUMBER = re.compile(r"(?<!\w)\d+(?!\w)")
_NAME_LAST = re.compile(
    rf'(\{{\s*)("\w+":\s*\{{\s*"probe_a[^{{}}]*\}}[^{{}}]*?)(,\s*)("\w+":\s*"(?:{"|".join(NAMES)})")'
)
_TYPE_NAME = re.compile(r"\b(number|integer|int)\b")


def _with_slots(text: str, *, counts: bool) -> str:
    for sample, slot in (*((name, NAME) for name in NAMES), *((call_id, CALL_ID) for call_id in CALL_IDS)):
        text = text.replace(sample, slot)
    return _STANDALONE_NUMBER.sub(INDEX, text) if counts else text


def _name_first(text: str) -> str:
    """A call cannot be enforced or streamed before its tool is known. The reader takes the keys in any order."""
    return _NAME_LAST.sub(r"\1\4\3\2", text)


def _around_json(text: str, arguments: Mapping[str, Any]) -> list[str]:
    """The text, split wherever it spells these arguments as JSON."""
    tokens = re.findall(r'"[^"]*"|\d+|\S', json.dumps(arguments))
    return re.split(r"\s*".join(map(re.escape, tokens)), text)


@dataclass(frozen=True)
class CallFinder:
    renderer: Renderer
    markers: Markers
    reasoning: ReasoningMarkers | None
    frame: AnswerFrame | None

    def syntax(self) -> CallSyntax | None:
        """None unless what the template writes can be read back whole."""
        one = self._turn(_PAIRS)
        if harmony.CHANNEL in one and harmony.RECIPIENT.replace(NAME, NAMES[0]) in one:
            return HARMONY
        try:
            found = next(filter(self._reads_back, self._candidates(one)), None)
        except ValueError:  # a sample's word is missing, or out of its place
            return None
        return found and self._with_empty_call(found)

    def _candidates(self, one: str) -> Iterator[CallSyntax]:
        if syntax := self._json_syntax(_name_first(one)):
            is_bare = not syntax.opener and syntax.head.startswith("{")
            yield replace(syntax, other_heads=(f'{{"type": "function", {syntax.head[1:]}',) * is_bare)  # as Llama may
        else:
            yield from self._pair_syntaxes(one)

    @cached_property
    def _counts_calls(self) -> bool:
        one, two = (set(_STANDALONE_NUMBER.findall(self._turn(*[_PAIRS] * count))) for count in (1, 2))
        return bool(two - one)

    def _slotted(self, text: str) -> str:
        return _with_slots(text, counts=self._counts_calls)

    def _turn(self, *arguments: Mapping[str, Any]) -> str:
        """What the model would write to make these calls, less any empty reasoning and the end token."""
        header, _, ending = after_question(self.renderer, samples.ANSWERED, tools=TOOLS).partition(ANSWER)
        header = header.removesuffix(self.frame.opener) if self.frame else header
        turn = after_question(self.renderer, calling(*arguments), tools=TOOLS)
        shared = common_prefix(header, turn)
        if without_reasoning(header.removeprefix(shared), self.reasoning).strip():
            return ""  # calls have a header of their own, which the prompt rules out
        turn = without_reasoning(turn.removeprefix(shared), self.reasoning)
        if not (self.frame and self.frame.closer):  # an answer's own closer may be the same marker as a call's
            turn = turn.removesuffix(common_suffix(turn, ending))
        return self.markers.before_end(turn).rstrip()

    def _json_syntax(self, one: str) -> CallSyntax | None:
        if len(parts := _around_json(one, _PAIRS)) != 2:
            return None
        two = _around_json(_name_first(self._turn(_PAIRS, _PAIRS)), _PAIRS)
        # DeepSeek-V3's template closes a run of calls only if it holds two.
        before, after = self._slotted(parts[0]), self._slotted((two if len(two) == 3 else parts)[-1])
        start = _first_slot(before)
        # A JSON object that holds the name as well begins the head.
        if (brace := before.rfind("{", 0, start)) >= 0 and "}" in after:
            start = brace
        return self._assembled(before[:start], before[start:], after, self._slotted(two[1]) if len(two) == 3 else None)

    def _pair_syntaxes(self, one: str) -> Iterator[CallSyntax]:
        before, *inner, after = map(self._slotted, _between_words(one, _PAIRS))
        string_opener, _, _, _, other_opener, after_other, _ = inner
        key_opener = common_suffix(before, after_other)
        between = after_other.removesuffix(key_opener)
        closer = common_prefix(between, after)
        backwards = self._turn(dict(reversed(_PAIRS.items())))
        pairs = PairSyntax(key_opener, other_opener, closer, between.removeprefix(closer))
        pairs = replace(
            pairs,
            sorts_keys=backwards.find("probe_a") < backwards.find("probe_b"),
            prints_python="'x'" in self._turn(_EVERY_TYPE),
        )

        before, start = before.removesuffix(key_opener), _first_slot(before)
        _, *rest = self._turn(_ONE_PAIR, _ONE_PAIR).split("7327")
        to_next = None
        if len(rest) == 2:
            to_next = self._slotted(rest[0].rpartition("probe_d")[0].replace("probe_d", KEY))
            to_next = to_next.removeprefix(closer).removesuffix(key_opener)
        syntax = self._assembled(before[:start], before[start:], after.removeprefix(closer), to_next)
        for quoted in _with_quotes(pairs, string_opener):
            yield _with_outer_marker_optional(replace(syntax, pairs=quoted))

    def _assembled(self, opener: str, head: str, ending: str, to_next: str | None) -> CallSyntax:
        """`ending` follows the last call's arguments, and `to_next` leads from one call's to the next one's."""
        if NAME not in head:
            raise ValueError(head)
        lead_in, opener = self._split_lead_in(opener)
        tail, separator = ending, None
        if to_next is not None and to_next.endswith(head):
            tail = common_prefix(ending, to_next.removesuffix(head)).rstrip()
            separator = to_next.removesuffix(head).removeprefix(tail)
        trigger = self.markers.leading(opener) or opener.rstrip("[ \n")
        if re.fullmatch("[a-z=]*", trigger):  # too common in ordinary text
            trigger = ""
        return CallSyntax(opener, head, tail, separator, ending.removeprefix(tail), trigger, lead_in=lead_in)

    def _split_lead_in(self, opener: str) -> tuple[str, str]:
        """Whitespace, or an empty answer."""
        rest = opener
        if self.frame and self.frame.closer and rest.startswith(empty := self.frame.opener + self.frame.closer):
            rest = rest.removeprefix(empty)
            rest = rest.removeprefix(max((common_prefix(rest, x) for x in self.frame.trailers), key=len, default=""))
        rest = rest.removeprefix(leading_space(rest))
        return opener[: len(opener) - len(rest)], rest

    def _with_empty_call(self, syntax: CallSyntax) -> CallSyntax:
        """Some templates write a call in another way if it has no arguments."""
        if self._reads_back(syntax, {}):
            return syntax
        written = self._slotted(self._turn({})).removeprefix(syntax.lead_in + syntax.opener).removesuffix(syntax.closer)
        head, name, tail = written.partition(NAME)
        extended = replace(
            syntax, variants=(*syntax.variants, replace(syntax, head=head + name, tail=tail, pairs=None))
        )
        return extended if name and self._reads_back(extended, {}) else syntax

    def _reads_back(self, syntax: CallSyntax, arguments: Mapping[str, Any] = _EVERY_TYPE) -> bool:
        wanted = [arguments] * (1 if syntax.separator is None else 2)
        reader = ReplyReader(ReplyStructure("none", syntax, dict.fromkeys(NAMES, _EVERY_TYPE_SCHEMA)))
        events = reader.feed(self._turn(*wanted).removeprefix(syntax.lead_in), Usage(), final=True)
        read = [
            event.name if isinstance(event, CallStart) else isinstance(event, CallArguments) and json.loads(event.text)
            for event in events
        ]
        return read == [item for call in zip(NAMES, wanted, strict=False) for item in call]


def _with_outer_marker_optional(syntax: CallSyntax) -> CallSyntax:
    """Qwen3-Coder often begins a call at its inner tag."""
    inner = syntax.opener.removeprefix(syntax.trigger)
    if syntax.closer or not inner.startswith("\n<"):
        return syntax
    return replace(syntax, variants=(replace(syntax, opener=inner.strip(), trigger=inner.strip()),))


def _first_slot(text: str) -> int:
    if not (match := _FIRST_SLOT.search(text)):
        raise ValueError(text)
    return match.start()


def _between_words(text: str, arguments: Mapping[str, Any]) -> list[str]:
    """The text before, between and after each key and value. A closing tag may repeat its key."""
    pieces, repeated = [], KEY
    for key, value in arguments.items():
        before, text = text.split(key, 1)
        opener, text = text.split(str(value), 1)
        pieces += [before.replace(repeated, KEY), opener.replace(key, KEY)]
        repeated = key
    return [*pieces, text.replace(repeated, KEY)]


def _with_quotes(pairs: PairSyntax, string_opener: str) -> Iterator[PairSyntax]:
    """The ways to read it, given how a number is written and how a string begins."""
    opener, closer = pairs.value_opener, pairs.value_closer
    if string_opener == opener:
        if opener[-2:] in ('="', "='") and closer.startswith(quote := opener[-1]):  # it quotes every value
            yield replace(pairs, value_opener=opener[:-1], value_closer=closer[1:], quote=quote)
        yield pairs
        return
    if string_opener.startswith(opener):
        yield replace(pairs, quote=string_opener.removeprefix(opener))
    yield replace(pairs, value_opener=_TYPE_NAME.sub(TYPE_WORD, opener), string_opener=string_opener)
