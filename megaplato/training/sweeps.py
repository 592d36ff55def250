"""Hydra's --multirun: a run for each combination of the values that a command line lists.

Hydra numbers its folders under the time of day. Here a run's folder is named after its values, inside run.dir, so the
same command finds it again, and so does one that lists more values.
"""

import math
import re
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException

from megaplato.errors import UserError
from megaplato.seeds import derive_seed
from megaplato.training.compose import Runs, compose_runs
from megaplato.training.overrides import TEXT_KEYS

_MOST_RUNS = 1000
_LONGEST_NAME = 200  # bytes. File systems allow 255


def compose_sweep(arguments: Sequence[str], config_dir: Path | None) -> list[Runs]:
    """Every run is checked before the first one trains."""
    choices = {}  # for each key, the overrides that it may have. Its last mention prevails
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"{argument!r} is not an override. List values with no spaces, as in train.lr=1e-4,3e-4.")
        if key.lstrip("+") == "experiment" and "experiment" in choices:
            raise UserError("Only one +experiment can be given. To sweep several, write +experiment=one,other.")
        choices[key.lstrip("+")] = [f"{key}={value}" for value in _values(key, text)] or [argument]
    swept = sorted(key for key, overrides in choices.items() if len(overrides) > 1)
    if not swept:
        raise UserError(
            "--multirun needs a key with several values, as in train.lr=1e-4,3e-4. To go on with one run of a sweep, "
            "leave it out, and give that run's folder as run.dir."
        )
    if math.prod(map(len, choices.values())) > _MOST_RUNS:
        raise UserError(f"The sweep has more than {_MOST_RUNS:,} runs. List fewer values.")
    sweep = []
    for overrides in product(*choices.values()):
        values = {key: override.partition("=")[2] for key, override in zip(choices, overrides, strict=True)}
        name = _folder_name([f"{key}={values[key]}" for key in swept if key != "run.dir"])
        sweep.append(compose_runs(overrides, config_dir, name))
    return sweep


def _values(key: str, text: str) -> list[str]:
    """As a command line spells them. It is empty if `text` is no sweep."""
    if key.endswith(TEXT_KEYS) and not re.search(r"""(^|,)[][{'"]|^choice\(""", text):  # such values need no quotes
        return list(dict.fromkeys(text.split(","))) if "," in text else []
    try:
        (parsed,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return []  # composing tells what is wrong with it
    if not parsed.is_sweep_override():
        return []
    if parsed.is_interval_sweep() or text.startswith("glob("):
        raise UserError(f"{key}={text} cannot be swept. List its values with commas, or use range(START,STOP,STEP).")
    try:
        values = list(islice(parsed.sweep_iterator(), _MOST_RUNS + 1))
    except (HydraException, ValueError, ArithmeticError):  # a step of 0, or a bound that is no number
        values = []
    if not values:
        raise UserError(f"{key}={text} gives no values. In range(START,STOP,STEP), STEP must lead from START to STOP.")
    return list(dict.fromkeys(map(_spelt, values)))


def _spelt(value: Any) -> str:
    """A number has one spelling, so that 1e3 finds the folder of 1000, and a range's rounding does not show."""
    return f"{value:.12g}" if isinstance(value, float) else str(Transformer.str(value))


def _folder_name(settings: list[str]) -> str:
    """A name that no shell needs quoted. If characters had to go, a hash keeps it apart from the others."""
    name = "+".join(settings)
    plain = re.sub(r"[^\w.=+-]+", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return name if plain == name else f"{plain}-{derive_seed(name) % 16**6:06x}"
