"""The errors for a file in no known format. Each offers only the options under which the file could read rightly."""

import re
from itertools import islice

from megaplato.ingest.containers.delimited import fits_rows, headers
from megaplato.ingest.containers.dotted import EACH_VALUE, paths_in
from megaplato.ingest.containers.file import NoTextError, UnknownFormatError
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile

_COLUMNS = "--column text=NAME, or --column context=NAME --column response=NAME"
# A time, a date, a tag or a line of JSON. A reader of plain lines would take it for speech.
_NO_SPEECH = re.compile(r"^.{0,40}(?:\d:\d\d|\d[-/.]\d\d?[-/.]\d)|^\s*(?:</?\w|[{\"].*[{,}]$)|(?:^|\t)[\d.]+(?:\t|$)")


def unknown_records(file: DialogueFile, records: Records) -> UnknownFormatError:
    """Lists the records' dotted paths, and points to a list of objects, which may be the real records."""
    values = dict(path for row in records.rows for path in paths_in(row))
    lists = [path for path, value in values.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    hint = f"If each record is a message or a pair, give {_COLUMNS}."
    if lists:
        alike = [steps for each in lists if (steps := each.split("."))[-1] == lists[0].rpartition(".")[2]]
        inner = [step[0] if len({*step}) == 1 else EACH_VALUE for step in zip(*alike, strict=False)]  # under many ids
        path = ".".join(filter(None, (file.reading.records or records.opening[0].key, *inner)))
        hint = f"If the messages are in a list, such as {lists[0]}, give --column records={path}. {hint}"
    return UnknownFormatError(
        f"{records.opening[0].source}: these records are no dialogue format that megaplato knows. Their keys are: "
        f"{', '.join(islice(values, 40)) or 'none'}. {hint}"
    )


def unknown_text(file: DialogueFile) -> UnknownFormatError:
    first = file.opening[0]
    forced = file.reading.format
    what = f"not in the format {forced}" if forced else "no dialogue format that megaplato knows"
    if "\0" in file.head:
        return NoTextError(f"{file.name} is {what}. It is not text. If it is UTF-16, give --encoding utf-16-le.")
    return UnknownFormatError(f"{first.source}: this is {what}. It begins {first.text[:80]!r}. {_hint(file)}")


def _hint(file: DialogueFile) -> str:
    texts = [line.text[:500] for line in file.opening]
    is_speech = 5 * sum(bool(_NO_SPEECH.search(text)) for text in texts) <= len(texts)
    if not any(character.isalpha() for text in texts for character in text):
        return "It holds only numbers, as a file of labels does, and no text."
    if texts[0].startswith(("//", "/*")):
        return "If it is JSON, delete the comments, which JSON cannot have."
    if texts[0].lstrip().startswith("<"):
        return "Web pages are not read. Export the chat as JSON or as text."
    if is_speech and 2 * sum("\t" in text for text in texts) > len(texts):
        return (
            f"If it is a table with a header, give {_COLUMNS}. If each line is a context and a response, perhaps after "
            "knowledge, give --format pairs. If each is a whole dialogue, give --format tabbed."
        )
    if any(len(header.names) > 1 and fits_rows(file, header) for header in islice(headers(file), 12)):
        return f"If it is a table, it needs a header, and {_COLUMNS}, with names from that header."
    if not file.reading.needs_replies:
        return "For a prompt on each line, add a first line that says context."
    if not is_speech:
        return "Its lines hold more than speech. Save it as a table, or in a format that docs/formats.md lists."
    return (
        "For a turn on each line, with empty lines between dialogues, give --format lines; if each opens with a name "
        "and a colon, --format transcript. docs/formats.md lists the other formats."
    )
