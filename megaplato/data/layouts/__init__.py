"""Sample styles: the ways to turn a dialogue into ids. `data.style` chooses one, and docs/data.md draws them.

Each style is one file here, and style.py has their contract. Other code asks `style_of(layout)` what it needs to know,
and never compares a style's name.
"""

from megaplato.config import SampleLayout
from megaplato.data.layouts.chat import ChatStyle
from megaplato.data.layouts.plato import PlatoStyle
from megaplato.data.layouts.plato2 import Plato2Style
from megaplato.data.layouts.style import SampleStyle
from megaplato.data.layouts.thread import ThreadStyle
from megaplato.errors import UserError

# Each value of `data.style`. Stored models name theirs, so a released one must stay.
STYLES: dict[str, type[SampleStyle]] = {"plato2": Plato2Style, "plato": PlatoStyle, "thread": ThreadStyle}
TEMPLATE_STYLE = "thread"  # the value to choose for a model in a chat template


def style_of(layout: SampleLayout) -> SampleStyle:
    """Returns the style that `data.style` names, or the chat template's if that takes one and `data.labels` is set."""
    if layout.style not in STYLES:
        raise UserError(f"data.style is {layout.style}, and must be one of: {', '.join(STYLES)}.")
    named = STYLES[layout.style]
    return ChatStyle(layout) if named.takes_template and layout.labels is not None else named(layout)
