"""Reads one file of dialogue as messages. Its format is recognised from its content, never from its name.

This is the registry of formats. Each line names a module of this package, and the values of --format that choose it.
Formats are tried from the top, so a specific one goes above a general one. `contract.py` says what a module must
define. Modules are named rather than imported here, so that `megaplato --help` need not load them.
"""

# Formats of records: JSON values, or the rows of a Parquet file or of a table with a header.
RECORD_FORMATS = {
    "native": ("native",),
    "pushshift": ("pushshift",),
    "convokit": ("convokit",),
    "oasst": ("oasst",),
    "personachat": ("personachat",),
    "chats": ("openai", "sharegpt", "kdconv", "molweni", "lccc"),
}
# Records that none of those recognises go to the general table reader, `tables.py`.
TABLE_FORMATS = ("table", "knover", "knover-tokenized")
# Formats of text that is neither JSON nor a table with a header.
TEXT_FORMATS = {
    "knover_numerical": ("knover-numerical",),
    "parlai": ("personachat",),
    "pairs": ("pairs", "lccc"),
    "eou": ("eou",),
}
FILE_LIST = "filelist"  # a file that lists other files, which `paths.py` reads

_GROUPS = (*RECORD_FORMATS.values(), TABLE_FORMATS, *TEXT_FORMATS.values(), (FILE_LIST,))
FORMATS = tuple(dict.fromkeys(name for names in _GROUPS for name in names))  # every value of --format
