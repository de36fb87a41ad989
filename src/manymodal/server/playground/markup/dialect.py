"""CommonMark with tables and maths, changed where it would drop characters that a model meant as text."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis

_ESCAPABLE = "*_`$#~"
_BEFORE_EMPHASIS = "([{\"'*_~>|-:"
_OPERAND = re.compile(r"[\w(]", re.ASCII)
_DUNDER = re.compile(r"__[a-z][a-z0-9_]*__(?!\w)")
_MATHS = re.compile(
    r"""\$\$(?P<display>[^`]+?)\$\$
    | \\\[(?P<bracketed>[^`]+?)\\\]
    | (?P<environment>\\begin\{(?P<name>[a-zA-Z]+\*?)\}[^`]+?\\end\{(?P=name)\})
    | \\\((?P<parenthesised>[^`]+?)\\\)
    # Prices and a shell's variables have dollars too.
    | (?<![\w$])\$(?P<tight>(?![\s|]+\$|\s)(?:\\.|[^$\\\n`])+)(?<!\s)\$(?![\w{(])
    | (?<![\w$])\$\ (?P<padded>[a-zA-Z]|(?=[^$\n]*[\\^_=])[^$\n`]+?)\ \$(?![\w{(])""",
    re.VERBOSE | re.ASCII,
)
_DISPLAYED = ("display", "bracketed", "environment")
_OPENS_DISPLAY = ("$$", r"\[", r"\begin{")
_CODE = re.compile(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)")
_HIDDEN_PIPE = "\0"  # the parser has already replaced any that the text had


def _push_maths(state: StateBlock | StateInline, found: re.Match[str]) -> None:
    token = state.push("maths", "math", 0)
    token.content, token.markup = found[found.lastgroup or 0], found[0]
    token.meta = {"is_display": found.lastgroup in _DISPLAYED}


def _inline_maths(state: StateInline, silent: bool) -> bool:
    if not (found := _MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        _push_maths(state, found)
    state.pos = found.end()
    return True


def _block_maths(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula's lines may start as a list's items do, or be a lone = as under a heading."""
    if state.is_code_block(start) or not getLine(state, start).startswith(_OPENS_DISPLAY):
        return False
    stop = next((line for line in range(start, end) if state.isEmpty(line)), end)
    source = "\n".join(getLine(state, line) for line in range(start, stop))
    if not (found := _MATHS.match(source)) or source[found.end() :].partition("\n")[0].strip():
        return False
    if not silent:
        _push_maths(state, found)
        state.line = start + found[0].count("\n") + 1
        state.tokens[-1].map = [start, state.line]
    return True


def _literal_backslash(state: StateInline, silent: bool) -> bool:
    """Most backslashes belong to TeX, a path or a regular expression."""
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if pair[0] != "\\" or pair[-1] in _ESCAPABLE:
        return False
    if not silent:
        state.pending += pair
    state.pos += len(pair)
    return True


def _cautious_emphasis(state: StateInline, silent: bool) -> bool:
    """The marks in (a+b)*(c+d), src/*/x and __init__ are text."""
    start, known = state.pos, len(state.delimiters)
    if not silent and (name := _DUNDER.match(state.src, start, state.posMax)):
        state.pending += name[0]
        state.pos = name.end()
        return True
    if not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1] if start else " "
    may_open = before.isspace() or not before.isascii() or before in _BEFORE_EMPHASIS
    may_open |= state.pos - start > 1 and before in ".,;!?/" and state.src[state.pos : state.pos + 1].isalnum()
    may_close = state.pos - start > 1 or not _OPERAND.match(state.src, state.pos)
    for delimiter in state.delimiters[known:]:
        delimiter.open &= may_open
        delimiter.close &= may_close
    return True


def _hide_pipes(state: StateCore) -> None:
    """A pipe in code or in a formula does not end a table's cell."""

    def hidden(line: str) -> str:
        line = _CODE.sub(lambda code: re.sub(r"(?<!\\)\|", _HIDDEN_PIPE, code[0]), line)
        return _MATHS.sub(lambda maths: maths[0].replace("|", _HIDDEN_PIPE), line)

    state.src = "\n".join(hidden(line) if "|" in line else line for line in state.src.split("\n"))


def _restore_pipes(state: StateCore) -> None:
    for token in state.tokens:
        for field in ("content", "markup", "info"):
            setattr(token, field, getattr(token, field).replace(_HIDDEN_PIPE, "|"))


def _whole_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A row's cells beyond the header's join its last one, where GitHub's rule would drop them."""
    known = len(state.tokens)
    if not table(state, start, end, silent):
        return False
    rows: dict[int, list[int]] = {}
    for index, token in enumerate(state.tokens[known:], known):
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(index)
    for line, cells in rows.items():
        written = escapedSplit(getLine(state, line).strip().removeprefix("|"))
        if surplus := "|".join(written[len(cells) :]).strip("| "):
            state.tokens[cells[-1]].content += f" | {surplus}"
    return True


class Dialect(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "linkify": True})
        # These would drop a line's indent, the spelling of an entity, and a line such as "[1]: https://...".
        self.disable(["newline", "entity", "reference"])
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is not a site in Paraguay
        self.core.ruler.before("block", "hide_pipes", _hide_pipes)
        self.core.ruler.after("block", "restore_pipes", _restore_pipes)
        self.block.ruler.at("table", _whole_table, {"alt": ["paragraph"]})
        self.block.ruler.before("table", "maths", _block_maths, {"alt": ["paragraph"]})
        self.inline.ruler.before("escape", "maths", _inline_maths)
        self.inline.ruler.before("escape", "literal_backslash", _literal_backslash)
        self.inline.ruler.at("emphasis", _cautious_emphasis)

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://"))

    def normalizeLinkText(self, link: str) -> str:
        return link
