import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.cli.groups import print_line


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or the folder of a sweep.")],
    out: Annotated[Path, Option(metavar="PNG", help="Where to draw their curves.")] = Path("compare.png"),
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the keys in which runs differ, with their best results, and draw their curves together."""
    from megaplato.tracking.comparing import describe, draw_together, read_runs, summaries

    found = read_runs(runs)
    results = summaries(found)
    print_line(json.dumps(results, indent=1, ensure_ascii=False, default=str) if as_json else describe(results))
    sys.stdout.flush()
    draw_together(found, out)
