"""Logs to Weights & Biases. It never prompts, and a failure of W&B never stops training.

Only numbers and megaplato's own strings are sent. Paths, names and texts are the user's, and could reveal whose chats
these are. Sample replies are sent only with wandb.replies.
"""

import logging
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from megaplato.config import Config, dotted
from megaplato.storage.run_folder import RunFolder
from megaplato.tracking.panels import REPLIES

log = logging.getLogger(__name__)

# By default, W&B's client adds the command line, the paths of the program and the run, the host's name, Slurm's and
# SageMaker's variables, the git remote, the code, the installed packages and the terminal's output.
_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "host": "",
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
# Safe, like fields with choices.
_CHOSEN_FROM_LISTS = ("model.architecture", "objective.name", "data.style", "init.inherit")


def public_config(section: Any, prefix: str = "") -> dict[str, Any]:
    """Returns those keys of a config, or of one section, that cannot hold a user's own text."""
    public = {}
    for each in fields(section):
        key, value = prefix + each.name, getattr(section, each.name)
        if is_dataclass(value):
            public[each.name] = public_config(value, f"{key}.")
        elif key == "parallel.deepspeed":
            public[each.name] = {name: leaf for name, leaf in dotted(value) if isinstance(leaf, int | float)}
        elif isinstance(value, int | float | None) or "choices" in each.metadata or key in _CHOSEN_FROM_LISTS:
            public[each.name] = value
    return public


class WandbLog:
    def __init__(self, config: Config, run_id: str) -> None:
        self._run: Any = None
        self._sends_replies = config.wandb.replies
        mode = os.environ.get("WANDB_MODE", "auto") if config.wandb.mode == "auto" else config.wandb.mode
        if mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if mode in ("auto", "online"):
            self._start(config, run_id, "online")
        if self._run is None:
            self._start(config, run_id, "offline")

    def _start(self, config: Config, run_id: str, mode: Any) -> None:
        folder = RunFolder(Path(config.run.dir))
        try:
            import wandb  # slow, and only rank 0 needs it

            if mode == config.wandb.mode == "online":  # or WANDB_MODE would prevent the login
                wandb.setup(wandb.Settings(mode=mode))
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                return
            settings = wandb.Settings(silent=True, init_timeout=30, finish_timeout=20, **_NOTHING_ELSE)
            self._run = wandb.init(
                project=config.wandb.project,
                id=run_id,
                resume="allow",
                dir=folder.path,
                config=public_config(config),
                mode=mode,
                settings=settings,
            )
            # W&B drops data if its own step goes back, as after a resume. So our "step" metric is the x axis.
            self._run.define_metric("*", step_metric="step")
        except Exception as error:
            log.warning("W&B did not start %s: %s", mode, error)
            self.close(failed=True)  # or its service would keep the run's id, and refuse it to an offline start
            return
        upload = f"wandb sync {shlex.quote(str(folder))}/{folder.offline_wandb_runs}"
        log.info("W&B: %s", self._run.url if mode == "online" else f"offline. To upload later: {upload}")

    def add(self, metrics: Mapping[str, float], replies: Sequence[tuple[str, str]]) -> None:
        try:
            if self._run:
                import wandb

                rows = [[metrics["step"], *example] for example in replies]
                table = (
                    {REPLIES: wandb.Table(["step", "prompt", "reply"], rows)} if rows and self._sends_replies else {}
                )
                self._run.log({**metrics, **table})
        except Exception as error:
            log.warning("W&B failed, and is off for the rest of this job: %s", error)
            self._run = None

    def alert(self, title: str, text: str, *, is_error: bool) -> None:
        """Sends an alert. W&B delivers at most one with the same title every five minutes."""
        try:
            if self._run:
                self._run.alert(title, text, level="ERROR" if is_error else "WARN", wait_duration=300)
        except Exception as error:
            log.warning("W&B did not take an alert: %s", error)

    def close(self, failed: bool) -> None:
        self._run = None
        try:
            # This finishes the run. W&B's own exit hook would print a traceback if the launcher had ended its service.
            if wandb := sys.modules.get("wandb"):
                wandb.teardown(exit_code=int(failed))
        except (Exception, SystemExit) as error:  # it calls sys.exit if its service has failed
            log.warning("W&B did not finish: %r", error)
