"""What `plan --from` reports: the method that `finetune` would choose, and each method's estimate."""

from dataclasses import asdict
from typing import Any

from megaplato.config import GB
from megaplato.errors import UserError
from megaplato.planner.describing import aligned
from megaplato.planner.methods import keys_of, name_of
from megaplato.planner.plan import Plan
from megaplato.training.finetuning.method import Method, Methods, describe_choice, describe_shortage


def compare_methods(source: str, methods: Methods) -> Plan:
    """Returns what `plan --from --json` prints."""
    choice = methods.choose()
    if choice is None:
        raise UserError(
            f"LoRA needs a chat template and the objective generation, dpo or kto, so finetune trains all of {source}. "
            "To plan for that, give --gpus N and init.path=MODEL in place of --from. `megaplato import` writes a MODEL."
        )
    planner, each_method = choice.method.planner, list(methods)
    return {
        "gpu": planner.cluster.gpu.name,
        "gpus": planner.ranks,
        "gpu_memory_gb": planner.cluster.gpu.memory_gb,
        "context": each_method[0].context,
        "methods": [*map(_row, each_method)],
        "chosen": None if choice.is_hopeless else _row(choice.method),
        "verdict": describe_shortage(choice) if choice.is_hopeless else describe_choice(choice),
    }


def _row(method: Method) -> dict[str, Any]:
    best, work = method.best, method.planner.work
    return {
        "name": name_of(method.spec.lora),
        "keys": keys_of(method.spec.lora),
        "lora": asdict(method.spec.lora),
        "least_memory_gb": round(method.least_bytes / GB, 2),
        "fits": best.fits,
        "longest_context": method.longest_context(),
        "tokens_per_second": round(work.config.input_tokens / best.speed.step_seconds) if best.fits else None,
    }


def describe_methods(plan: Plan) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        counts = (f"{row[key]:,}" if row[key] else "-" for key in ("longest_context", "tokens_per_second"))
        return [row["name"], row["keys"], f"{row['least_memory_gb']:,.1f}", *counts, "fits" if row["fits"] else ""]

    headings = ["method", "keys", "least GB", "longest context", "tokens/s", ""]
    return "\n".join(
        [
            f"Estimates for {plan['gpus']:,} x {plan['gpu']} of {plan['gpu_memory_gb']:g} GB, and conversations of "
            f"{plan['context']:,} tokens.",
            "",
            *aligned([headings, *map(cells, plan["methods"])]),
            "",
            plan["verdict"],
        ]
    )
