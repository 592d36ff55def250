"""Reads CHANGELOG.md's upgrade steps, which alone can excuse a change to what a release offered.

A step is a list item under `### Upgrading`. It opens with a bold sentence that names what changed:

    - **`--old-option` and `old.key` are gone.** Give `--new-option`.
    - **`train.warmup` in `+experiment=finetune` is now null.** Give `train.warmup=500` to keep it as it was.

A name elsewhere in a step excuses nothing, and neither does a step of the pinned release or of an earlier one.
"""

import json
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    headline: str
    remedy: str

    @property
    def is_removal(self):
        return self.headline.endswith(" gone.")

    def names(self, name):
        return f"`{name}`" in self.headline

    def is_about(self, choice):
        """A step that names an experiment or a size is about only that one."""
        named = re.findall(r"`((?:\+experiment|model)=\w+)`", self.headline)
        return not named or any(each in choice.split() for each in named)


class UpgradeSteps:
    def __init__(self, changelog, since):
        """Takes the steps of the versions that are newer than `since`, which stand above it."""
        newer, _ = re.split(rf"^## {re.escape(since)}\b", changelog, flags=re.MULTILINE)
        sections = re.findall(r"^### Upgrading\n(.*?)(?=^#|\Z)", newer, re.MULTILINE | re.DOTALL)
        items = (" ".join(item.split()) for section in sections for item in re.split(r"(?m)^- |\n\n", section))
        self._steps = [Step(*found.groups()) for item in items if (found := re.fullmatch(r"\*\*(.+?)\*\* (.+)", item))]

    def excuse_removal(self, name):
        return any(step.is_removal and step.names(name) for step in self._steps)

    def excuse_change(self, name):
        """For an option or a method that is still there, but is used otherwise or has another default."""
        return any(not step.is_removal and step.names(name) for step in self._steps)

    def excuse_default(self, key, old, choice=""):
        """The step must also give the override that brings the old value back."""
        override = f"{key}={old if isinstance(old, str) else json.dumps(old, separators=(',', ':'))}"
        return any(
            not step.is_removal
            and step.names(key)
            and step.is_about(choice)
            and override in re.split("[` ]", step.remedy)
            for step in self._steps
        )
