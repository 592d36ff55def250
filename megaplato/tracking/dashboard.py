"""Builds and publishes the W&B workspace for a project's runs."""

import os

import wandb
from wandb_workspaces.reports.v2 import LinePlot, WeavePanelSummaryTable
from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

from megaplato.errors import UserError
from megaplato.tracking.panels import PANELS, REPLIES


def workspace(entity: str, project: str) -> Workspace:
    sections = [
        Section(name, [LinePlot(title=title, x="step", y=[*keys]) for title, keys in charts.items()], is_open=True)
        for name, charts in PANELS.items()
    ]
    sections.append(Section("Sample replies", [WeavePanelSummaryTable(table_name=REPLIES)], is_open=True))
    return Workspace(entity, project, "megaplato", sections, WorkspaceSettings(x_axis="step"))


def publish(entity: str | None, project: str) -> str:
    """Saves the workspace to W&B, and returns its URL."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if os.environ.get("WANDB_MODE", "online") != "online" or not wandb.login(prompt=False, verify=False):
        raise UserError("Publishing needs a W&B account: run `wandb login`, and unset WANDB_MODE.")
    try:
        return workspace(entity or wandb.Api().default_entity or "", project).save().url
    except Exception as error:  # its client raises many kinds
        raise UserError(f"W&B did not take the dashboard: {error}. The project {project} must have a run.") from None
