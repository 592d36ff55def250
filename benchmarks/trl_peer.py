"""Runs TRL's side of a benchmark: `trl_peer.py MODEL SEQUENCES OUT SETTINGS`, where SETTINGS is JSON for SFTConfig.

With a `loss_type`, they are DPOConfig's, and SEQUENCES has pairs. The reference model's time counts as step time.

SETTINGS has three extra keys:

    rank      the rank of LoRA on all linear layers, or 0 for all weights. With bf16, a frozen base is in bf16
    seconds   a limit on the steps' time, over which the learning rate then decays
    kl        the weight of a KL divergence from the starting model, on the tokens that are in the loss

It prints a line when the first step begins, and another when the last has ended.
"""

import json
import sys
import time
from copy import deepcopy
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

DEFAULTS = {"bf16": False, "gradient_checkpointing": False, "max_length": None, "num_train_epochs": 1}
QUIET: dict[str, Any] = {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


class PrintMarkers(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        print("step 0, validation is left out", flush=True)

    def on_train_end(self, _args: Any, state: Any, *_: object, **__: object) -> None:
        print(f"step {state.global_step}, validation is left out", flush=True)


class Deadline(TrainerCallback):
    """Stops training after a time. The learning rate decays linearly to that or the last step, whichever is first."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._began = time.perf_counter()

    def _share_spent(self) -> float:
        return (time.perf_counter() - self._began) / self._seconds

    def on_step_begin(self, args: Any, state: Any, _control: Any, optimizer: Any, **_: object) -> None:
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(0, 1 - max(self._share_spent(), state.global_step / state.max_steps))

    def on_step_end(self, _args: Any, _state: Any, control: Any, **_: object) -> None:
        control.should_training_stop |= self._share_spent() >= 1


class TrainerWithKL(SFTTrainer):
    def __init__(self, *args: Any, weight: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self._weight, self._start = weight, deepcopy(self.model).eval()

    def compute_loss(self, model: Any, inputs: Any, **_: object) -> torch.Tensor:
        labels = inputs.pop("labels")[:, 1:]
        in_loss = labels != -100
        with torch.no_grad(), self.accelerator.autocast():
            old = self._start(**inputs).logits[:, :-1][in_loss].float().log_softmax(-1)
        new = model(**inputs).logits[:, :-1][in_loss].float().log_softmax(-1)
        divergence = functional.kl_div(new, old, reduction="batchmean", log_target=True)
        return functional.nll_loss(new, labels[in_loss]) + self._weight * divergence


class TrainerOnIds(DPOTrainer):
    """Takes the pairs' token ids as they are, so that both sides train on the same tokens."""

    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        return dataset


def train_on_pairs(model: str, pairs: str, out: str, settings: dict[str, Any]) -> None:
    """Trains with DPO. A reference model that stays in memory is loaded in the precision that it computes in."""
    config = DPOConfig(out, remove_unused_columns=False, **QUIET, **settings)
    policy, reference = AutoModelForCausalLM.from_pretrained(model, dtype="float32"), None
    if not config.precompute_ref_log_probs:
        reference = AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16" if config.bf16 else "float32")
    dataset, tokenizer = Dataset.from_json(pairs, cache_dir=out), AutoTokenizer.from_pretrained(model)
    marks = PrintMarkers()
    marks.on_train_begin()  # since the trainer precomputes the reference's scores as it is made
    trainer = TrainerOnIds(
        policy, reference, config, train_dataset=dataset, processing_class=tokenizer, callbacks=[marks]
    )
    trainer.train()
    trainer.save_model()


def train_on_sequences(model: str, sequences: str, out: str, settings: dict[str, Any]) -> None:
    rank, seconds, kl = settings.pop("rank"), settings.pop("seconds", None), settings.pop("kl", None)
    config = SFTConfig(
        out,
        model_init_kwargs={"dtype": "bfloat16" if rank and settings["bf16"] else "float32"},
        completion_only_loss=True,
        **QUIET,
        **settings,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=32, target_modules="all-linear") if rank else None
    options = {
        "train_dataset": Dataset.from_json(sequences, cache_dir=out),
        "callbacks": [PrintMarkers(), Deadline(seconds)] if seconds else [PrintMarkers()],
        "peft_config": lora,
    }
    trainer = TrainerWithKL(model, config, weight=kl, **options) if kl else SFTTrainer(model, config, **options)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    model, examples, out, given = sys.argv[1:]
    settings = DEFAULTS | json.loads(given)
    (train_on_pairs if "loss_type" in settings else train_on_sequences)(model, examples, out, settings)
