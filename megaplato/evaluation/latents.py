"""Reports what kind of reply each value of a latent model's z stands for."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from megaplato.inference.responder import Candidate, best
from megaplato.terminal import snippet

_EXAMPLES = 3


class BestReplies(NamedTuple):
    """The best candidate for one request, and the best text for each value of z."""

    chosen: Candidate
    by_z: dict[int | None, str]

    @classmethod
    def of(cls, candidates: list[Candidate]) -> "BestReplies":
        return cls(best(candidates), {each.z: each.text for each in sorted(candidates, key=lambda each: each.score)})


def report(
    texts: Sequence[str], posteriors: Iterable[list[float]], generated: Sequence[BestReplies]
) -> list[dict[str, Any]]:
    """Returns an entry for each value of z, the commonest first. Each argument has one item for each true reply."""
    posterior = np.array(list(posteriors))  # [replies, K]
    likeliest = posterior.argmax(1)
    entries = []
    for z in range(posterior.shape[1]):
        surest = [at for at in np.argsort(-posterior[:, z], kind="stable") if likeliest[at] == z]
        chosen = [at for at, each in enumerate(generated) if each.chosen.z == z]
        entries.append(
            {
                "z": z,
                "share": len(surest) / len(texts),
                "chosen": len(chosen) / len(generated),
                "typical": _first_different(texts[at] for at in surest),
                "written": _first_different(generated[at].by_z[z] for at in surest or chosen),
            }
        )
    return sorted(entries, key=lambda entry: -entry["share"])


def _first_different(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))[:_EXAMPLES]


def describe(entries: list[dict[str, Any]]) -> str:
    lines = []
    unused = [entry for entry in entries if not (entry["share"] or entry["chosen"])]
    for entry in (each for each in entries if each not in unused):
        lines.append(f"z={entry['z']}: {entry['share']:.1%} of true replies, {entry['chosen']:.1%} of the model's")
        for label, key in ("true: ", "typical"), ("model:", "written"):
            lines += [f"    {label} {snippet(text)}" for text in entry[key]]
    if unused:
        lines.append(f"Unused: z={', '.join(str(entry['z']) for entry in unused)}")
    return "\n".join(lines)
