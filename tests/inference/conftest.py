from dataclasses import replace

import pytest

from fixtures import random_model
from megaplato.config import SampleLayout
from megaplato.storage.model_folder import write_model


@pytest.fixture
def stored_as(corpus, tmp_path):
    """Writes a random model of a kind, and gives its folder."""

    def write(objective="generation", evaluator=None, **layout):
        layout = SampleLayout(**{"max_context": 32, "max_response": 12} | layout)
        model = random_model(corpus.tokenizer, layout, objective, roles=4)
        write_model(replace(model, evaluator=evaluator), tmp_path / objective)
        return tmp_path / objective

    return write
