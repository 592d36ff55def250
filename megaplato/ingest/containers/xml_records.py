"""The records of an XML file, which are the children of its root."""

import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile, Record

# Android writes an emoji as references to its two UTF-16 halves, which XML forbids.
_HALVES = re.compile(r"&#(5[56]\d{3});&#(5[67]\d{3});")


def xml_records(file: InputFile) -> Iterator[Record]:
    parser = etree.XMLPullParser(encoding="utf-8", resolve_entities=False, huge_tree=True)
    rest = ""  # the references that end a block, since a half may follow in the next
    try:
        for number, block in enumerate(file.blocks()):
            text = rest + block if number else block.lstrip()
            rest = text[len(text.rstrip("&#;0123456789")) :]
            parser.feed(_HALVES.sub(_whole_character, text.removesuffix(rest)).encode(errors="surrogateescape"))
            for _, element in parser.read_events():
                if (root := element.getparent()) is not None and root.getparent() is None:
                    yield Record(file.at(element.sourceline), _as_value(element))
                    element.clear()
                    del root[: root.index(element)]
        parser.close()
    except (etree.XMLSyntaxError, RecursionError) as error:
        raise UserError(f"{file.name} cannot be read as XML: {error}.") from None


def _whole_character(halves: re.Match[str]) -> str:
    return "".join(chr(int(half)) for half in halves.groups()).encode("utf-16", "surrogatepass").decode("utf-16")


def _as_value(element: Any) -> Any:
    """Returns an element's text or, if it has attributes or children, an object of those with its `text`."""
    children: dict[str, list[Any]] = {}
    for child in element.iterchildren(etree.Element):
        children.setdefault(etree.QName(child).localname, []).append(_as_value(child))
    members = {**element.attrib} | {name: each if len(each) > 1 else each[0] for name, each in children.items()}
    text = "".join(element.itertext()).strip()
    return ({"text": text} if text and not children else {}) | members if members else text
