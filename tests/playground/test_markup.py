"""What a reply's Markdown is rendered as."""

import pytest

from manymodal.server.playground.markup.tree import blocks_of


def spelled(node):
    """As tag(children), with a link's address and an item's number. A formula's grouping is left out."""
    if isinstance(node, str):
        return node
    tag, attributes, *children = node
    inner = "".join(map(spelled, children))
    if tag in ("div", "span", "thead", "tbody", "mrow", "mi", "mn", "mo"):
        return inner
    return f"{tag}{''.join(f'[{attributes[x]}]' for x in ('href', 'value') if x in attributes)}({inner})"


def shown(text):
    return "".join(spelled(block["node"]) for block in blocks_of(text))


@pytest.mark.parametrize(
    "text",
    [
        r"1 & 2 \\ 3 & 4",
        "(a+b)*(c+d)*(e+f), a*b*c, 2**3**4, 2 * 3 * 4",
        "Like so:\n    def f(*args, **kw):\n        return g(*args, **kw)",
        r"src/*/x/*.py, .*a.* b, C:\dir\.git, __init__, a_b_c, \|x\|, \{",
        "make \\\n  all",
        "$5 and $10, $HOME/$USER, ${a}${b}",
        "<b onclick=x>a</b> <!-- b --> &amp; &#65;",
        "[a](javascript:b) [c](data:text/html,d) handlers[0]() x[i](y) main.py a@b.com",
        "[1]: the source",
        r"\[ never closed",
    ],
)
def test_text_keeps_every_character(text):
    assert shown(text) == f"p({text})"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# A\n**b** *c* `<d>` ~~e~~ \\*f\\*", "h2(A)p(strong(b) em(c) code(<d>) del(e) *f*)"),
        ("**a *b* c** (**d**), 是**重点**的 **e**f", "p(strong(a em(b) c) (strong(d)), 是strong(重点)的 strong(e)f)"),
        ("**a**/**b** in src/**/c/**/d", "p(strong(a)/strong(b) in src/**/c/**/d)"),
        ("3. a\n   - b\n\n7. c", "ol(li[3](p(a)ul(li(p(b))))li[7](p(c)))"),
        ("> a\n\n```py\n**unclosed `|`", "blockquote(p(a))pre(**unclosed `|`)"),
        ("    def f(*args, **kw)", "pre(def f(*args, **kw))"),
        ("|a|b|\n|-|-|\n|`a || b`|$|x|$|", "table(tr(th(a)th(b))tr(td(code(a || b))td(math(|x|))))"),
        ("|a|b|\n|-|-|\n|$5|$6|\n|c|d|e|", "table(tr(th(a)th(b))tr(td($5)td($6))tr(td(c)td(d | e)))"),
        ("![a](http://x.invalid/b)", "p(a[http://x.invalid/b](Image: a))"),
        ("See https://x.invalid/a_b.", "p(See a[https://x.invalid/a_b](https://x.invalid/a_b).)"),
        (r"$\|x\|_2$ \(a*b*c\) $ y^2 $ $5% x$", "p(math(‖xmsub(‖2)) math(a*b*c) math(msup(y2)) math(5%x))"),
        ("So\n$$\na\n=\nb\n+ c\n$$\nholds", "p(So)math(a=b+c)p(holds)"),
        (r"\[1 & 2 \\ 3 & 4\]", "math(mtable(mtr(mtd(1)mtd(2))mtr(mtd(3)mtd(4))))"),
        (r"\begin{aligned}a&=b\\&=c\end{aligned}", "math(mtable(mtr(mtd(a)mtd(=b))mtr(mtd()mtd(=c))))"),
        (r"$\unknown{x}$ $\frac{1}$", r"p(code($\unknown{x}$) code($\frac{1}$))"),
        (r"$\href{javascript:a}{b}$", "p(math(b))"),
    ],
)
def test_markdown_and_maths_are_rendered(text, expected):
    assert shown(text) == expected
