"""The text of a message that is stored as HTML."""

import re

from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig
from lxml import etree, html

_PARSER = html.HTMLParser(encoding="utf-8", huge_tree=True)
_LAYOUT = ParserConfig(css=CSS_PROFILES["strict"], annotation_rules={"blockquote": ["quotation"]})
# What a forum or a mail program repeats of earlier messages, and what it shows about a picture or a link.
# Gmail's <div> is kept if it has quotations, since answers may lie between them, unless dashes show a forwarded mail.
# Its first gmail_attr says who wrote. Lines that are typed below that one inherit its class.
_NOT_TYPED = etree.XPath(
    "//aside | //blockquote[@type or @itemtype] | //*[@class='lightbox-wrapper' or contains(@class, 'yahoo_quoted')]"
    " | //*[contains(@class, 'gmail_quote')][self::blockquote or not(blockquote[@class='gmail_quote'])"
    " or starts-with(normalize-space(), '-----')] | //div[@class='gmail_attr'][1]"
)


def html_text(markup: str) -> str:
    """Returns the text as a browser lays it out. Each line of a quotation that the writer chose begins with `>`."""
    page = _laid_out(markup, in_place_of_untyped="")
    text = page.get_text()
    lines = text.split("\n")
    for start, end, _ in page.get_annotations():
        if quoted := text[start:end].strip():
            first = text.count("\n", 0, text.index(quoted, start))
            for number in range(first, first + quoted.count("\n") + 1):
                lines[number] = f"> {lines[number]}".rstrip()
    return "\n".join(lines).replace("\xa0", " ").strip()


def html_mail_text(markup: str) -> str:
    """Returns a mail as plain text, with the line `>` for each quotation. Any other <blockquote> only indents."""
    text = _laid_out(markup, in_place_of_untyped=">").get_text().replace("\xa0", " ")
    return re.sub(r"(?m)^[ *]*> *$", ">", text).strip()  # a list or a table indents that line


def _laid_out(markup: str, in_place_of_untyped: str) -> Inscriptis:
    """Lays out the markup, keeping code's indentation and each emoji's `alt`."""
    tree = html.document_fromstring(f"<body>{markup}".encode(), _PARSER)
    for element in _NOT_TYPED(tree):
        element.clear(keep_tail=True)
        element.tag, element.text = "div", in_place_of_untyped
    for emoji in tree.xpath("//emoji | //img[contains(@class, 'emoji')]"):
        emoji.tag, emoji.text = "span", emoji.get("alt", "")
    for code in tree.iter("codeblock"):  # Teams's
        code.tag = "pre"
    etree.strip_tags(tree, "code", "span")  # inside <pre>, their own white space would be collapsed
    return Inscriptis(tree, _LAYOUT)
