"""The text of a message that is stored as HTML."""

from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig
from lxml import etree, html

_PARSER = html.HTMLParser(encoding="utf-8", huge_tree=True)
_LAYOUT = ParserConfig(css=CSS_PROFILES["strict"], annotation_rules={"blockquote": ["quotation"]})
# What a forum or a mail program repeats of earlier messages, and what it shows about a picture or a link.
_NOT_TYPED = etree.XPath(
    "//aside | //blockquote[@type or @itemtype] | //*[@class='lightbox-wrapper' or contains(@class, 'gmail_quote')]"
    " | //*[contains(@class, 'yahoo_quoted')]"
)
# Gmail wraps a quotation, the line that introduces it and any inline answers in one element.
_FIRST_GMAIL_QUOTATION = etree.XPath("//div[contains(@class, 'gmail_quote')]/blockquote[@class='gmail_quote'][1]")


def html_text(markup: str, quotation_mark: str = "> ") -> str:
    """Returns the text as a browser lays it out, with code's indentation, each emoji's `alt`, and marked quotations."""
    tree = html.document_fromstring(f"<body>{markup}".encode(), _PARSER)
    for quotation in _FIRST_GMAIL_QUOTATION(tree):
        wrapper = quotation.getparent()
        from_quotation = wrapper[wrapper.index(quotation) :]
        wrapper.clear(keep_tail=True)
        wrapper.extend(from_quotation)
    for element in _NOT_TYPED(tree):
        element.drop_tree()
    for emoji in tree.xpath("//emoji | //img[contains(@class, 'emoji')]"):
        emoji.tag, emoji.text = "span", emoji.get("alt", "")
    for code in tree.iter("codeblock"):  # Teams's
        code.tag = "pre"
    etree.strip_tags(tree, "code", "span")  # inside <pre>, their own white space would be collapsed
    page = Inscriptis(tree, _LAYOUT)
    text = page.get_text()
    lines = text.split("\n")
    for start, end, _ in page.get_annotations():
        if quoted := text[start:end].strip():
            first = text.count("\n", 0, text.index(quoted, start))
            for number in range(first, first + quoted.count("\n") + 1):
                lines[number] = f"{quotation_mark}{lines[number]}".rstrip()
    return "\n".join(lines).replace("\xa0", " ").strip()
