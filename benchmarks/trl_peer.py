"""TRL's side of finetuning.py: `trl_peer.py MODEL SEQUENCES OUT SETTINGS`, where SETTINGS is JSON for SFTConfig.

It prints a line when the first step begins, and another when the last has ended.
"""

import json
import sys

from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Marks(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        print("step 0, validation is left out", flush=True)

    def on_train_end(self, *_: object, **__: object) -> None:
        print("last step, validation is left out", flush=True)


if __name__ == "__main__":
    model, sequences, out, settings = sys.argv[1:]
    config = SFTConfig(
        out,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        gradient_checkpointing=False,
        completion_only_loss=True,
        max_length=None,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"bf16": False, **json.loads(settings)},
    )
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_json(sequences, cache_dir=out), callbacks=[Marks()])
    trainer.train()
    trainer.save_model()
