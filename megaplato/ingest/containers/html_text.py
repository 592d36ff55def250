"""The text of a message that is stored as HTML."""

from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig
from lxml import etree, html

_PARSER = html.HTMLParser(encoding="utf-8", huge_tree=True)
_LAYOUT = ParserConfig(css=CSS_PROFILES["strict"])
# What a forum or a mail program repeats of earlier messages, and what it shows about a picture or a link.
_NOT_TYPED = etree.XPath(
    "//aside | //blockquote[@type or @itemtype] | //*[@class='lightbox-wrapper' or contains(@class, 'gmail_quote')]"
    " | //*[contains(@class, 'yahoo_quoted')]"
)


def html_text(markup: str) -> str:
    """Returns the text as a browser lays it out, with the indentation of code, and with each emoji's `alt`."""
    tree = html.document_fromstring(f"<body>{markup}".encode(), _PARSER)
    for element in _NOT_TYPED(tree):
        element.drop_tree()
    for emoji in tree.xpath("//emoji | //img[contains(@class, 'emoji')]"):
        emoji.tail = emoji.get("alt", "") + (emoji.tail or "")
    for code in tree.iter("codeblock"):  # Teams's
        code.tag = "pre"
    etree.strip_tags(tree, "code", "span")  # inside <pre>, their own white space would be collapsed
    return Inscriptis(tree, _LAYOUT).get_text().replace("\xa0", " ").strip()
