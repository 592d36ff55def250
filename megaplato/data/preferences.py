"""How a corpus stores what people preferred. A corpus with no preferences has none of these files.

    SPLIT.pairs    two replies to the same message, of which the first is the better
    SPLIT.labels   a reply, and whether it is good or bad

In both files, the entries of one thread are contiguous, and within those the entries of one parent message. If a parent
has more than GROUP_SIZE replies, they are compared in groups, and each group's entries are contiguous too.
"""

import numpy as np

from megaplato.data.trees import INDEX
from megaplato.text.message import SPLITS

PAIR = np.dtype([("chosen", INDEX), ("rejected", INDEX)])
LABEL = np.dtype([("node", INDEX), ("is_good", "?")])

PAIRS = {split: f"{split}.pairs" for split in SPLITS}
LABELS = {split: f"{split}.labels" for split in SPLITS}
PREFERENCE_FILES = (*PAIRS.values(), *LABELS.values())

GROUP_SIZE = 9  # the most replies to one message that are compared with each other
