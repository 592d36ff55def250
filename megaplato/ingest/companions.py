"""Files that an export has beside its conversations. Some would pass for tables of messages, so their names decide."""

from collections.abc import Collection
from pathlib import Path

# For Slack, ChatGPT and Claude: the files that show a folder to be such an export, and those with no conversation.
_EXPORTS = [
    (
        {"users.json", "channels.json"},
        {
            "users.json",
            "channels.json",
            "groups.json",
            "dms.json",
            "mpims.json",
            "integration_logs.json",
            "canvases.json",
        },
    ),
    (
        {"user.json", "conversations.json"},
        {"user.json", "chat.html", "message_feedback.json", "shared_conversations.json", "model_comparisons.json"},
    ),
    ({"users.json", "conversations.json"}, {"users.json", "projects.json", "memories.json"}),
]


def companions_among(paths: Collection[Path]) -> set[Path]:
    names: dict[Path, set[str]] = {}
    for path in paths:
        names.setdefault(path.parent, set()).add(path.name)
    return {
        folder / name
        for folder, own in names.items()
        for signs, companions in _EXPORTS
        if signs <= own
        for name in own & companions
    }
