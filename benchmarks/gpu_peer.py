"""The baseline of gpu_finetuning.py: TRL's SFTTrainer or, where TRL is missing, transformers' Trainer, at its fastest.

All weights are trained in mixed precision, as ours are. Under LoRA the base and PEFT's adapters are in bf16.
"""

import gc
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

from megaplato.config import GB, LoraConfig
from megaplato.engine.hardware import choose_dtype, peak_memory, reset_peak_memory

try:
    import datasets
    import trl

    HAS_TRL = True
except ImportError:
    HAS_TRL = False

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRIAL_STEPS = 3  # The first warms up, and is not timed.

Sequences = list[dict[str, list[int]]]  # as TRL takes them: input_ids, and a completion_mask


class EpochResult(NamedTuple):
    tokens: int  # input tokens, without padding
    steps: int
    seconds: float
    peak_gb: float


class BatchSettings(NamedTuple):
    batch_size: int
    accumulation: int
    padding_free: bool  # If not, sequences of similar length are batched together and padded.
    checkpointing: bool


class StepTimer(transformers.TrainerCallback):
    """Times the steps after the skipped ones, and synchronises with the GPU only before and after them."""

    def __init__(self, skipped_steps: int) -> None:
        self.skipped_steps = skipped_steps
        self.started = self.seconds = 0.0

    def on_step_begin(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        if state.global_step == self.skipped_steps:
            self.started = self.now()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = self.now() - self.started

    @staticmethod
    def now() -> float:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@dataclass(frozen=True)
class Baseline:
    model_folder: Path
    lora: LoraConfig
    scratch: Path
    name = "TRL" if HAS_TRL else "transformers"

    def best_epoch(self, sequences: Sequences, steps: int) -> EpochResult:
        """Runs an epoch of about `steps` with the fastest settings that fit.

        Activation checkpointing is the last resort.
        """
        transformers.logging.disable_progress_bar()
        per_step = max(1, round(len(sequences) / steps))
        for checkpointing in False, True:
            for _, settings in sorted(self._trials(sequences, per_step, checkpointing)):
                if epoch := self._epoch(sequences, settings):
                    print(f"  the peer's best: {settings}")
                    return epoch
        sys.exit(f"{self.name} runs out of memory with every setting.")

    def _trials(
        self, sequences: Sequences, per_step: int, checkpointing: bool
    ) -> Iterator[tuple[float, BatchSettings]]:
        """Yields the seconds per token of each setting tried. The batch is halved until it fits, then while that helps.

        Each trial takes sequences of median length, which need as little padding as a sorted epoch does.
        """
        by_length = sorted(sequences, key=lambda each: len(each["input_ids"]))
        for padding_free in False, True:
            best = math.inf
            for size in sorted({math.ceil(per_step / 2**halvings) for halvings in range(per_step + 1)}, reverse=True):
                settings = BatchSettings(size, round(per_step / size), padding_free, checkpointing)
                count = TRIAL_STEPS * size * settings.accumulation
                trial = by_length[max(0, len(sequences) - count) // 2 :][:count]
                if epoch := self._epoch(trial, settings, skipped_steps=1):
                    yield (per_token := epoch.seconds / epoch.tokens), settings
                    if per_token > best:
                        break
                    best = per_token

    def _epoch(self, sequences: Sequences, settings: BatchSettings, skipped_steps: int = 0) -> EpochResult | None:
        """Trains a fresh model. Returns None if the GPU runs out of memory."""
        gc.collect()
        reset_peak_memory(DEVICE)
        try:
            trainer = self._trainer(sequences, settings)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(clock := StepTimer(skipped_steps))
            steps = trainer.train().global_step
        except torch.OutOfMemoryError:
            print(f"  out of memory: {settings}")
            return None
        return EpochResult(
            sum(len(each["input_ids"]) for each in sequences), steps, clock.seconds, peak_memory(DEVICE) / GB
        )

    def _model(self, dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"dtype": dtype if self.lora.rank else torch.float32, "device_map": DEVICE}
        if transformers.utils.is_flash_attn_2_available():
            options["attn_implementation"] = "flash_attention_2"
        if self.lora.base in ("int8", "nf4"):
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_8bit=self.lora.base == "int8",
                load_in_4bit=self.lora.base == "nf4",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model_folder, use_cache=False, **options)
        if not self.lora.rank:
            return model
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=self.lora.rank, lora_alpha=self.lora.alpha, target_modules="all-linear"
        )
        return peft.get_peft_model(model, config, autocast_adapter_dtype=dtype == torch.float16)

    def _trainer(self, sequences: Sequences, settings: BatchSettings) -> Any:
        dtype = choose_dtype("auto", DEVICE)
        model = self._model(dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_folder)
        tokenizer.pad_token = tokenizer.eos_token
        arguments = {
            "output_dir": self.scratch,
            "num_train_epochs": 1,
            "per_device_train_batch_size": settings.batch_size,
            "gradient_accumulation_steps": settings.accumulation,
            "gradient_checkpointing": settings.checkpointing,
            "train_sampling_strategy": "random" if settings.padding_free else "group_by_length",
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "optim": "adamw_torch_fused",
            "use_cpu": DEVICE.type == "cpu",
            "logging_nan_inf_filter": False,  # which would wait for the GPU after each micro-batch
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if HAS_TRL:
            datasets.disable_progress_bars()
            own = {"completion_only_loss": True, "max_length": None, "padding_free": settings.padding_free}
            config, dataset = trl.SFTConfig(**arguments, **own), datasets.Dataset.from_list(sequences)
            return trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)

        def labelled(input_ids: list[int], completion_mask: list[int]) -> dict[str, list[int]]:
            labels = [id_ if in_loss else -100 for id_, in_loss in zip(input_ids, completion_mask, strict=True)]
            return {"input_ids": input_ids, "labels": labels}

        flattening, padding = transformers.DataCollatorWithFlattening(), transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments),
            data_collator=flattening if settings.padding_free else padding,
            train_dataset=[labelled(**each) for each in sequences],
        )
