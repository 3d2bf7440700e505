"""HTML in which a string is always text. Only `element` and an explicit `Markup` make markup."""

import html
from collections.abc import Sequence

from tunefarm.support.text import printable


class Markup(str):
    """HTML that is already safe."""


def element(name: str, *children: str | None, **attributes: str) -> Markup:
    """A trailing underscore is dropped from an attribute's name, as in `class_`. None is left out."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children if child)
    return Markup(f"<{name}{spelt}>{content}</{name}>")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Markup:
    """A column with nothing in it is left out."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    head = element("thead", element("tr", *(element("th", header[column], scope="col") for column in used)))
    body = element(
        "tbody", *(element("tr", *(element("td", row[column]) for column in used)) for row in rows)
    )
    return element("div", element("table", head, body), class_="table")


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def card(title: str, *content: str | None, wide: bool = False) -> Markup:
    return element("section", element("h3", title), *content, class_="card wide" if wide else "card")


def note(text: str) -> Markup:
    return element("p", text, class_="note")


def figure(svg: str, description: str) -> Markup:
    return element("div", Markup(svg), class_="chart", role="img", aria_label=description)


def bar(share: float, kind: str = "") -> Markup:
    filled = element("span", style=f"width:{100 * share:.1f}%")
    text = "<1%" if 0 < share < 0.005 else f"{share:.0%}"
    return element("div", element("div", filled, class_=f"bar {kind}"), text, class_="share")


def numeral(text: str) -> Markup:
    return element("span", text, class_="number")
