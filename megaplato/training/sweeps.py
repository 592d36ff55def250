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
from hydra.core.override_parser.types import QuotedString, Transformer
from hydra.errors import HydraException

from megaplato.errors import UserError
from megaplato.seeds import derive_seed
from megaplato.training.compose import Runs, compose_parsed
from megaplato.training.experiments import ConfigFiles
from megaplato.training.overrides import TEXT_KEYS, parse_value, to_overrides

_MOST_RUNS = 1000
_LONGEST_NAME = 200  # bytes. File systems allow 255


def compose_sweep(arguments: Sequence[str], config_dir: Path | None) -> list[Runs]:
    """Returns the configs of every run of a sweep, so that all are checked before the first one trains."""
    texts = {}  # the last mention of a key wins
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"{argument!r} is not an override. List values with no spaces, as in train.lr=1e-4,3e-4.")
        if key.lstrip("+") == "experiment" and "experiment" in texts:
            raise UserError("Only one +experiment can be given. To sweep several, write +experiment=one,other.")
        texts[key.lstrip("+")] = text
    choices = {key: _swept_values(key, text) or {text: parse_value(key, text)} for key, text in texts.items()}
    swept = sorted(key for key, values in choices.items() if len(values) > 1)
    if not swept:
        raise UserError(
            "--multirun needs a key with several values, as in train.lr=1e-4,3e-4. To go on with one run of a sweep, "
            "leave it out, and give that run's folder as run.dir."
        )
    if math.prod(map(len, choices.values())) > _MOST_RUNS:
        raise UserError(f"The sweep has more than {_MOST_RUNS:,} runs. List fewer values.")
    files, sweep = ConfigFiles(config_dir), []
    for combination in product(*choices.values()):
        labels = dict(zip(choices, combination, strict=True))
        name = _folder_name([f"{key}={labels[key]}" for key in swept if key != "run.dir"])
        overrides = to_overrides((key, choices[key][label]) for key, label in labels.items())
        sweep.append(compose_parsed(overrides, files, name))
    return sweep


def _swept_values(key: str, text: str) -> dict[str, Any]:
    """Returns the values that `text` sweeps over, by their labels in folder names. It is empty if there is no sweep."""
    if key.endswith(TEXT_KEYS) and not re.search(r"""(^|,)[][{'"]|^choice\(""", text):  # such values need no quotes
        return {each: parse_value(key, each) for each in text.split(",")} if "," in text else {}
    try:
        (parsed,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return {}  # parse_value says what is wrong with it
    if not parsed.is_sweep_override():
        return {}
    if parsed.is_interval_sweep() or text.startswith("glob("):
        raise UserError(f"{key}={text} cannot be swept. List its values with commas, or use range(START,STOP,STEP).")
    try:
        values = list(islice(parsed.sweep_iterator(), _MOST_RUNS + 1))
    except (HydraException, ValueError, ArithmeticError):  # a step of 0, or a bound that is no number
        values = []
    if not values:
        raise UserError(f"{key}={text} gives no values. In range(START,STOP,STEP), STEP must lead from START to STOP.")
    return {_label(value): _plain(value) for value in values}


def _label(value: Any) -> str:
    """Spells each number in one way, so that 1e3 finds the folder of 1000, and a range's rounding errors are hidden."""
    return f"{value:.12g}" if isinstance(value, float) else str(Transformer.str(value))


def _plain(value: Any) -> Any:
    """Returns one of Hydra's parsed values with plain strings, and without a range's rounding errors."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, float):
        return float(_label(value))
    return value.text if isinstance(value, QuotedString) else value


def _folder_name(settings: list[str]) -> str:
    """Returns a name that needs no quotes in a shell. If characters had to be dropped, a hash keeps it unique."""
    name = "+".join(settings)
    plain = re.sub(r"[^\w.=+-]+", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return name if plain == name else f"{plain}-{derive_seed(name) % 16**6:06x}"
