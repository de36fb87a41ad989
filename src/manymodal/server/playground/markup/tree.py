"""A node is a string, or [tag, attributes, *children]. The page builds elements from these, and parses no HTML."""

from typing import Any

from markdown_it.tree import SyntaxTreeNode

from manymodal.server.playground.markup.dialect import Dialect
from manymodal.server.playground.markup.maths import typeset

Node = str | list[Any]

_DIALECT = Dialect()
# The page's own title is its h1.
_TAGS = {"s": "del"} | {f"h{level}": f"h{level + 1}" for level in range(1, 6)}
_SIDES = {"text-align:right": {"class": "right"}, "text-align:center": {"class": "centred"}}


def _link(node: SyntaxTreeNode, children: list[Node]) -> list[Node]:
    """A picture is only linked to, since fetching it would tell its host whatever the model put in the address."""
    is_image = node.type == "image"
    if not (address := str(node.attrs["src" if is_image else "href"])):  # as in handlers[0]()
        return ["![" if is_image else "[", *children, "]()"]
    attributes = {"href": address, "title": node.attrs.get("title", address), "target": "_blank"}
    return [["a", attributes | {"rel": "noopener noreferrer"}, "Image: " * is_image, *(children or [address])]]


def _maths(node: SyntaxTreeNode) -> Node:
    is_display = node.meta["is_display"]
    shown = typeset(node.content, is_display=is_display) or ["code", {"class": "verbatim"}, node.markup]
    return ["span", {"class": "maths wide" if is_display else "maths", "title": node.markup}, shown]


def _nodes(node: SyntaxTreeNode) -> list[Node]:
    children = [part for child in node.children for part in _nodes(child)]
    match node.type:
        case "inline":
            return children
        case "text" | "text_special":
            return [node.content]
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [["pre", {"caption": node.info.strip()}, node.content.removesuffix("\n")]]
        case "maths":
            return [_maths(node)]
        case "link" | "image":
            return _link(node, children)
        case "table":
            return [["div", {"class": "wide"}, ["table", {}, *children]]]
        case "paragraph":
            return [["p", {"dir": "auto"}, *children]]
        case "list_item":
            return [["li", {"value": node.info} if node.info else {}, *children]]
    return [[_TAGS.get(node.tag, node.tag), _SIDES.get(str(node.attrs.get("style")), {}), *children]]


def blocks_of(text: str) -> list[dict[str, Any]]:
    """Each outermost block, with the line that it starts on."""
    tokens = _DIALECT.parse(text)
    if any(token.level >= _DIALECT.options.maxNesting - 1 for token in tokens):
        raise RecursionError  # the parser has left out what lies deeper
    blocks = SyntaxTreeNode(tokens).children
    return [{"line": block.map[0], "node": _nodes(block)[0]} for block in blocks if block.map]
