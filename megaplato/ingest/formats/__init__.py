"""Reads one file of dialogue as messages. Its format is recognised from its content.

This is the registry of formats. Each line names a module of this package, and the values of --format that choose it.
Formats are tried from the top, so a specific one goes above a general one. `contract.py` says what a module must
define. Modules are named rather than imported here, so that `megaplato --help` need not load them.

An export that only names its fields needs no module. It is a row in `rows.yaml`.
"""

from importlib.resources import files

import yaml

ROWS = yaml.load(files(__name__).joinpath("rows.yaml").read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))

# Formats of records: JSON values, or the rows of a Parquet file or of a table with a header.
RECORD_FORMATS = {
    "native": ("native",),
    "messengers.telegram": ("telegram",),
    "messengers.slack": ("slack",),
    "messengers.meta": ("messenger",),
    "exports": tuple(row["name"] for row in ROWS["exports"]),
    "chatgpt": ("chatgpt",),
    "claude": ("claude",),
    "open_webui": ("open-webui",),
    "pushshift": ("pushshift",),
    "convokit": ("convokit",),
    "oasst": ("oasst",),
    "personachat": ("personachat",),
    "duconv": ("duconv",),
    "empathetic": ("empathetic",),
    "context_columns": ("context-columns",),
    "chats": ("openai", "sharegpt", "kdconv", "molweni", "lccc"),
    "trl": ("trl",),
    "templated": ("templated",),
}
# Records that none of those recognises go to the general table reader, `tables.py`.
TABLE_FORMATS = ("table", "dolly", "knover", "knover-tokenized")
# Formats of text whose lines bear marks of their own. They are tried before a table's header is looked for.
MARKED_FORMATS = {
    "mail": ("mail",),
    "subtitles": ("subtitles",),
    "logs": tuple(row["name"] for row in ROWS["logs"]),
    "messengers.whatsapp": ("whatsapp",),
    "cornell": ("cornell",),
    "parlai_episodes": ("parlai",),
    "conv": ("conv",),
    "chatterbot": ("chatterbot",),
}
# Formats of text that a table with a header could pass for. They are tried last.
PLAIN_FORMATS = {
    "knover_numerical": ("knover-numerical",),
    "parlai": ("personachat",),
    "dialogpt": ("dialogpt",),
    "tabbed": ("tabbed",),
    "pairs": ("pairs", "lccc"),
    "eou": ("eou",),
    "transcript": ("transcript",),
    "turn_lines": ("lines",),
}
TEXT_FORMATS = MARKED_FORMATS | PLAIN_FORMATS
FILE_LIST = "filelist"  # a file that lists other files, which `paths.py` reads

_GROUPS = (*RECORD_FORMATS.values(), TABLE_FORMATS, *TEXT_FORMATS.values(), (FILE_LIST,))
FORMATS = tuple(dict.fromkeys(name for names in _GROUPS for name in names))  # every value of --format
