"""Runs a model under DeepSpeed. No other package imports DeepSpeed."""

import logging
import os
import sys


def _to_standard_error(_record: logging.LogRecord) -> bool:
    for handler in logging.getLogger("DeepSpeed").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    return True


def _is_not_cpu_warning(record: logging.LogRecord) -> bool:
    """Drops DeepSpeed's warning that it found no GPU. A CPU is supported, and a run logs its device anyway."""
    return not str(record.msg).startswith("Setting accelerator to CPU")


# DeepSpeed logs to standard output, and starts while it is being imported. A filter can be in place before that.
logging.getLogger("DeepSpeed").addFilter(_to_standard_error)
logging.getLogger("DeepSpeed").addFilter(_is_not_cpu_warning)

# On a Mac, DeepSpeed would choose Metal, on which megaplato does not train. It chooses while it is being imported.
if sys.platform == "darwin":
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
