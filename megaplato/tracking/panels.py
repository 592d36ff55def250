"""Lists the charts, for both the W&B dashboard and the picture in a run's folder."""

REPLIES = "valid/replies"


def _both(name: str) -> tuple[str, str]:
    return f"train/{name}", f"valid/{name}"


# Sections, their charts' titles, and each chart's metrics.
PANELS: dict[str, dict[str, tuple[str, ...]]] = {
    "Losses": {
        "Loss": _both("loss"),
        "Perplexity": _both("perplexity"),
        "NLL": _both("nll_loss"),
        "Bag of words": _both("bow_loss"),
        "Response selection": _both("selection_loss"),
        "Coherence": _both("coherence_loss"),
        "Masked language modelling": _both("mlm_loss"),
        "Accuracy on true and negative replies": _both("selection_accuracy") + _both("coherence_accuracy"),
    },
    "Preferences": {
        "Preference loss": _both("preference_loss"),
        "Accuracy": _both("accuracy"),
        "Margin": _both("margin"),
        "Reward of the chosen replies": _both("chosen_reward"),
        "Tokens in the reply that the model prefers": _both("preferred_length"),
        "KTO's baseline": _both("kl"),
    },
    "Latent health": {
        "Posterior entropy": _both("posterior_entropy"),
        "Values of z in use": _both("latents_in_use"),
        "Perplexity with the posterior's z": _both("posterior_perplexity"),
    },
    "Optimisation": {
        "Gradient norm": ("train/grad_norm",),
        "Learning rate": ("train/lr",),
        "Loss scale": ("train/loss_scale",),
    },
    "Health": {
        "Goodput: share of time in steps that were kept": ("perf/goodput",),
        "Skipped steps": ("train/skipped_steps",),
        "Rollbacks": ("train/rollbacks",),
        "Slowdown of the slowest rank": ("perf/slowdown",),
        "Slowest rank": ("perf/slowest_rank",),
        "Jobs that lost a rank": ("perf/lost_ranks",),
        "Jobs whose replicas differed": ("perf/mismatches",),
        "Jobs that failed in validation or logging": ("perf/failures",),
    },
    "Speed": {
        "Tokens per second": ("perf/tokens_per_s",),
        "Reply tokens per second": ("perf/reply_tokens_per_s",),
        "MFU": ("perf/mfu",),
        "Peak memory, GB": ("perf/peak_memory_gb",),
        "Share of time waiting for data": ("perf/data_wait",),
    },
}
# The constant values that a healthy run logs for these metrics. A picture leaves their charts out until one differs.
HEALTHY_VALUES = dict.fromkeys(("train/skipped_steps", "train/rollbacks", "perf/slowest_rank"), 0)
HEALTHY_VALUES |= dict.fromkeys(("perf/lost_ranks", "perf/mismatches", "perf/failures"), 0) | {"perf/slowdown": 1}
