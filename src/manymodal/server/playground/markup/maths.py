"""From TeX to MathML, which browsers typeset."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

# Those that only shape a formula. TeX can also ask for a link or a style.
_ATTRIBUTES = re.compile(
    "accent(under)?|columnalign|display(style)?|fence|form|largeop|linethickness|[lr]space|mathvariant|m(ax|in)size"
    "|movablelimits|notation|scriptlevel|separator|stretchy|width"
)
_CHILDREN = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3, "mover": 2, "munder": 2, "munderover": 3}
_NOT_UNDERSTOOD = re.compile(r"\\.+|[{}&]")
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]+;")
_FUNCTION = re.compile("[a-z]{2,}")
_SYNONYMS = {"aligned": "align*", "gathered": "matrix", "gather": "matrix", "gather*": "matrix"}
_ENVIRONMENT = re.compile(r"(?<=\\begin\{)[a-z*]+|(?<=\\end\{)[a-z*]+")


def _tree(element: Element) -> list[Any]:
    text = element.text or ""
    is_stray = (element.tag == "mi" and _NOT_UNDERSTOOD.fullmatch(text)) or "linebreak" in element.attrib
    if is_stray or len(element) != _CHILDREN.get(element.tag, len(element)):
        raise ValueError(text)
    if element.tag == "mi" and _FUNCTION.fullmatch(text):  # or sin x would read sinx
        return ["mo", {"lspace": "0.1em", "rspace": "0.17em"}, text]
    attributes = {name: value for name, value in element.attrib.items() if _ATTRIBUTES.fullmatch(name)}
    return [element.tag, attributes, _REFERENCE.sub(lambda x: html.unescape(x[0]), text), *map(_tree, element)]


def typeset(tex: str, *, is_display: bool) -> list[Any] | None:
    """None unless all of it is understood, since a formula with a part missing is a wrong one."""
    tex = re.sub(r"(?<!\\)%", r"\\%", tex)  # a model means per cent, not a comment
    tex = _ENVIRONMENT.sub(lambda name: _SYNONYMS.get(name[0], name[0]), tex)
    # Browsers break lines only between a table's rows.
    for attempt in (tex, rf"\begin{{matrix}}{tex}\end{{matrix}}"):
        try:
            return _tree(convert_to_element(attempt, display="block" if is_display else "inline"))
        except Exception:  # the converter's errors have no common base
            continue
    return None
