"""Estimates PLATO-XL on 8 and on 256 GPUs, by `plan --rehearse`. It needs no GPU. docs/planning.md has the method.

python benchmarks/scale.py [FILE]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from megaplato.cli.failures import reporting_failures
from megaplato.data.corpus import CORPUS
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare

GPUS = 8, 256


def planned(*arguments: str) -> dict[str, Any]:
    """Returns the JSON of `plan --rehearse`. A rehearsal needs a process of its own."""
    command = [sys.executable, "-m", "megaplato", "plan", *arguments, "--rehearse", "--json"]
    return json.loads(subprocess.check_output(command))


def figures(plan: dict[str, Any]) -> dict[str, str]:
    layout, found = plan["configured"], plan["rehearsal"]
    return {
        "tp, pp, shard": ", ".join(str(layout[key]) for key in ("tp", "pp", "shard")),
        "recomputed layers": str(layout["recomputed"]),
        "micro-batches a rank": str(found["micro_batches"]),
        **{f"a layer: {name.replace('_', ' ')}": f"{count:,}" for name, count in found["a_layer"].items()},
        "bytes copied, a parameter a micro-batch": str(found["copied_bytes_a_parameter"]),
        "syncs inside the micro-batches": str(found["syncs"]["in_micro_batches"]),
        "GB between nodes": f"{found['between_nodes_gb']:.2f}",
        "peak GB of tensors": f"{found['peak_memory_gb']:.1f}",
        "estimated seconds a step": f"{found['step_seconds']:.2f}",
        "estimated MFU": f"{found['mfu']:.1%}",
        "the same, by the planner's formula": f"{layout['mfu']:.1%}",
    }


def main(data: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")  # if it stays absent, the rehearsal takes the built-in chats
        if data and CORPUS.holds(Path(data)):
            corpus = Path(data)
        elif data:
            prepare({"train": DialogueFiles([Path(data)])}, corpus, None)
        columns = [figures(planned("+experiment=plato_xl", f"data.path={corpus}", f"--gpus={gpus}")) for gpus in GPUS]
    print(f"{'PLATO-XL, on H100s':42}" + "".join(f"{gpus:>10}" for gpus in GPUS))
    for name in columns[0]:
        print(f"{name:42}" + "".join(f"{column[name]:>10}" for column in columns))


if __name__ == "__main__":
    with reporting_failures():
        main(*sys.argv[1:])
