"""The length limit in a chat template: the model's context length, or less if memory requires it."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

from megaplato.config import CONTEXT_STEP, Config
from megaplato.data.chats.mixture import ChatMixture
from megaplato.data.comparisons.index import LabelIndex
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.layouts import style_of
from megaplato.data.mixture import Mixture
from megaplato.engine.hardware import choose_dtype
from megaplato.engine.job import Job
from megaplato.errors import UserError
from megaplato.inference.parsing import reply_format_of
from megaplato.planner.layouts import job_planner
from megaplato.planner.measuring import measure_samples
from megaplato.planner.workload import Workload
from megaplato.storage.run_folder import RunFolder
from megaplato.training.starting import spec_of

log = logging.getLogger(__name__)


def fit_to_memory(config: Config, samples: Mixture, job: Job) -> Mixture:
    """Lowers data.max_context if the longest sample would not fit, and returns the samples under the final limit.

    A limit that the user has lowered stays, and so does that of a run that has begun.
    """
    data, shape = config.data, config.step_shape
    if shape is None or not style_of(data).is_templated or data.longest != config.model.positions:
        return samples
    sequences = 2 if isinstance(samples, ComparisonMixture) else 1  # a pair may have twice the limit

    def fits(longest: int) -> bool:
        trial = deepcopy(config)
        trial.step_shape = shape._replace(longest=min(shape.longest, sequences * longest))
        spec = spec_of(trial, samples)
        dtype = choose_dtype(config.train.precision, job.device, job)
        return job_planner(Workload(trial, spec, dtype, job.device.type), job).configured().fits

    def lower_limit() -> int | None:
        """Returns a limit that fits, or None if none is needed or none helps. The planner then says what would."""
        if RunFolder(Path(config.run.dir)).checkpoints().steps() or fits(shape.longest):
            return None
        least = data.longest - data.max_context + 2
        limits = [limit for limit in range(CONTEXT_STEP, shape.longest, CONTEXT_STEP) if limit > least]
        fitting = bisect_left(limits, True, key=lambda limit: not fits(limit))
        return limits[fitting - 1] if fitting else None

    if (limit := job.ranks.first(lower_limit)) is None:
        return samples
    data.max_context -= data.longest - limit
    log.warning(
        "The longest conversation has %s tokens, and memory holds %s, so data.max_context is %d.",
        *(f"{shape.longest:,}", f"{limit:,}", data.max_context),
    )
    return job.ranks.own(lambda: measure_samples(config, samples, job.ranks.rank / job.ranks.size))


def check_left_out(config: Config, samples: Mixture, *, warns: bool = True) -> None:
    """Warns of training replies that are left out or lose context, and refuses a corpus with none to train on."""
    if isinstance(samples, ComparisonMixture) and not samples.count("train"):
        raise UserError(_no_comparisons(config, samples))
    problems = list(_problems(config, samples)) if isinstance(samples, ChatMixture) else []
    if problems and not samples.size("train"):
        raise UserError(f"No reply of {samples.name} can be trained on. {' '.join(problems)}")
    for problem in problems if warns else ():
        log.warning("%s", problem)


def _no_comparisons(config: Config, samples: ComparisonMixture) -> str:
    name, unit = config.objective.name, samples.index_class.unit
    lack = f"objective.name={name} trains on {unit}, and the training data has none."
    if held_out := samples.count("valid") + samples.count("test"):
        return f"{lack} The {held_out:,} that the data has are all held out. Give more, or give --valid FILE."
    if any(len(corpus.labels["train"]) for corpus in samples.corpora):
        return f"{lack} A pair is two replies to one message. For single good and bad replies, use objective.name=kto."
    return (
        f"{lack} They come from chosen and rejected replies, thumbs or retries, or from the ranks or scores of "
        "several replies to one message. If each message has one reply with a score, add a column `thumb` of up and "
        "down, for objective.name=kto. To train on the replies themselves, give objective.name=generation, which a "
        "run from a Diamante model needs too."
    )


def _problems(config: Config, samples: ChatMixture) -> Iterator[str]:
    found, data = samples.stats, config.data
    total = f"{samples.count('train'):,} {samples.index_class.unit}"
    if samples.index_class is LabelIndex and all(each.labels["train"]["is_good"].all() for each in samples.corpora):
        yield (
            "No training reply is bad, so KTO has nothing to tell apart. objective.name=generation trains on good ones."
        )
    if not style_of(data).is_templated:
        if found.too_long:
            cause = f"the turn before is longer than data.max_context={data.max_context} allows"
            yield f"{found.too_long:,} of {total} are left out, since {cause}."
        return
    cause = "all that the model can read"
    if data.longest != config.model.positions:
        cause = "the sum of data.max_context, max_response and max_knowledge"
    limit = f"The limit is {data.longest:,} tokens, {cause}."
    if found.too_long:
        yield (
            f"{found.too_long:,} of {total} are left out, since a reply is never truncated. With the "
            f"system prompt and the message before, they take up to {found.longest_left_out:,} tokens. {limit}"
        )
    if found.shortened:
        turns = f" A context also has at most data.max_turns={data.max_turns}." if data.max_turns else ""
        yield f"{found.shortened:,} of {total} are trained on without their oldest turns. {limit}{turns}"
    calls_tools = any(corpus.has_tool_calls for corpus in samples.corpora)
    if calls_tools and not reply_format_of(data.sample_layout, samples.tokenizer).has_calls:
        yield (
            "megaplato cannot read the form in which this chat template writes calls. They are trained on, but serve "
            "and evaluate will refuse tools. To use those, train with --template chatml."
        )
    for reason, count in found.refused.items():
        yield f"{count:,} of {total} are left out, since the chat template refuses them: {reason}."
