"""TRL's side of finetuning.py: `trl_peer.py MODEL SEQUENCES OUT SETTINGS`, where SETTINGS is JSON for SFTConfig.

Its key `rank` is that of PEFT's LoRA on all linear layers, or 0 for all weights. In bf16, a frozen base is loaded so.
It prints a line when the first step begins, and another when the last has ended.
"""

import json
import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Marks(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        print("step 0, validation is left out", flush=True)

    def on_train_end(self, *_: object, **__: object) -> None:
        print("last step, validation is left out", flush=True)


if __name__ == "__main__":
    model, sequences, out, given = sys.argv[1:]
    settings = {"bf16": False, **json.loads(given)}
    rank = settings.pop("rank")
    config = SFTConfig(
        out,
        model_init_kwargs={"dtype": "bfloat16" if rank and settings["bf16"] else "float32"},
        use_cpu=True,
        gradient_checkpointing=False,
        completion_only_loss=True,
        max_length=None,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=32, target_modules="all-linear") if rank else None
    dataset = Dataset.from_json(sequences, cache_dir=out)
    trainer = SFTTrainer(model, config, train_dataset=dataset, callbacks=[Marks()], peft_config=lora)
    trainer.train()
    trainer.save_model()
