"""The records of an XML file, which are the children of its root."""

import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile, Record

# Android writes references that XML forbids: to control characters, and to the two UTF-16 halves of an emoji.
_REFERENCES = re.compile(r"(?:&#\d{1,5};)+")


def xml_records(file: InputFile) -> Iterator[Record]:
    parser = etree.XMLPullParser(encoding="utf-8", resolve_entities=False, huge_tree=True)
    rest = ""  # the references that end a block, since a half may follow in the next
    try:
        for number, block in enumerate(file.blocks()):
            text = rest + block if number else block.lstrip()
            rest = text[len(text.rstrip("&#;0123456789")) :]
            parser.feed(_REFERENCES.sub(_allowed, text.removesuffix(rest)).encode(errors="surrogateescape"))
            for _, element in parser.read_events():
                if (root := element.getparent()) is not None and root.getparent() is None:
                    yield Record(file.at(element.sourceline), _as_value(element))
                    element.clear()
                    del root[: root.index(element)]
        parser.close()
    except (etree.XMLSyntaxError, RecursionError) as error:
        raise UserError(f"{file.name} cannot be read as XML: {error}.") from None


def _allowed(references: re.Match[str]) -> str:
    units = "".join(chr(int(code)) for code in re.findall(r"\d+", references[0]))
    text = units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return "".join(f"&#{ord(each)};" for each in text if each >= " " or each in "\t\n\r")


def _as_value(element: Any) -> Any:
    """Returns an element's text or, if it has attributes or children, an object of those with its `text`."""
    children: dict[str, list[Any]] = {}
    for child in element.iterchildren(etree.Element):
        children.setdefault(etree.QName(child).localname, []).append(_as_value(child))
    members = {**element.attrib} | {name: each if len(each) > 1 else each[0] for name, each in children.items()}
    text = "".join(element.itertext()).strip()
    return ({"text": text} if text and (element.text or "").strip() else {}) | members if members else text
