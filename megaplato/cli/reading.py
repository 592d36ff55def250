"""The options of every command that reads dialogue files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.cli.groups import named_values
from megaplato.ingest.conditions import Condition
from megaplato.ingest.formats import FORMATS
from megaplato.ingest.options import FIELDS, ReadOptions

Paths = Annotated[
    list[Path], Argument(metavar="FILE...", help="Dialogue files, folders or globs, plain, compressed or in zips.")
]


def reading_options(
    format_: Annotated[str | None, Option("--format", metavar="NAME", help=f"One of: {', '.join(FORMATS)}.")] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="For files that have no byte-order mark.")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="FIELD=NAME", help=f"The column, key or dotted path of one of: {', '.join(FIELDS)}."),
    ] = None,
    drop_if: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="Leave out the records of which this holds. Also != < <= > and >=."),
    ] = None,
    html: Annotated[bool, Option("--html", help="The texts are HTML. Read them as a browser shows them.")] = False,
    time_format: Annotated[str | None, Option(metavar="FORMAT", help="For strptime, as in %d/%m/%Y %H:%M.")] = None,
    session_gap: Annotated[
        float | None,
        Option(metavar="MINUTES", help="Cut a log at longer silences; 0 never cuts. Default: 360 for messengers."),
    ] = None,
    redact: Annotated[
        bool | None,
        Option(
            "--redact/--no-redact",
            help="Redact personal data (PII), links and handles, or nothing. By default, prepare and finetune redact "
            "personal data, and other commands nothing.",
            show_default=False,
        ),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A value not to redact, such as your own phone number.")
    ] = None,
    merge_turns: Annotated[
        bool | None,
        Option(
            "--merge-turns/--no-merge-turns",
            help="Join one speaker's consecutive messages into a turn, with a line for each. By default, commands "
            "other than convert do so in messengers' exports and other logs.",
            show_default=False,
        ),
    ] = None,
    target_speaker: Annotated[
        str | None, Option(metavar="REGEX", help="Train only on the replies of speakers whose name contains this.")
    ] = None,
    target_if: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="Train only on the replies of which this holds. Also != < <= > and >=."),
    ] = None,
    skip_malformed: Annotated[bool, Option("--skip-malformed", help="Skip and count malformed records.")] = False,
) -> ReadOptions:
    columns = dict(named_values("--column", column))
    return ReadOptions(
        format=format_,
        encoding=encoding,
        records=columns.pop("records", None),
        columns=columns,
        drop_if=tuple(Condition.parse(text, "--drop-if") for text in drop_if or ()),
        is_html=html,
        time_format=time_format,
        session_gap=session_gap,
        redact=redact,
        keep=tuple(keep or ()),
        merge_turns=merge_turns,
        target_speaker=target_speaker,
        target_if=tuple(map(Condition.parse, target_if or ())),
        skip_malformed=skip_malformed,
    )
