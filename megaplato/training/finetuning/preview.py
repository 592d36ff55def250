"""Finds the input that `finetune` would give a model, for `inspect`, by taking the same steps in a temporary folder.

It reads no weights, and does not import the engine, which is slow to load.
"""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from torch import Tensor

from megaplato.config import LoraConfig, SampleLayout
from megaplato.data.chats.mixture import samples_for
from megaplato.data.corpus import Corpus, read_report
from megaplato.data.mixture import Mixture
from megaplato.data.sample import Sample
from megaplato.evaluation.dialogues import DialogueEntry, entries_of, linked_entries, without_tool_use
from megaplato.evaluation.inspecting import InspectedReply, Inspection
from megaplato.evaluation.skipping import why_no_sample
from megaplato.folders import expand_home, stored_kind
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.linking import linked_in_memory
from megaplato.ingest.notes import silenced
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare_files
from megaplato.interop.chat_template import given_template, open_chat
from megaplato.interop.family import embedding_rows
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.interop.outline import outline_of
from megaplato.interop.tokenizer_files import reading_tokenizer
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.storage.locate import open_model, stored_spec
from megaplato.storage.model_folder import write_model
from megaplato.storage.run_folder import RunFolder
from megaplato.text.message import SPLITS
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.training.finetuning.importing import STYLES, check_own_template
from megaplato.training.finetuning.inputs import TEST_SHARE
from megaplato.training.finetuning.settings import finetune_config
from megaplato.training.finetuning.system_prompt import choose_system

_SURVEYED = 200  # replies that are laid out at least, to count those that are left out
_SPARE_MESSAGES = 10_000  # that are read again, for those that `prepare` drops


def open_start(source: str, template: str | None) -> StoredModel:
    """Returns the model that `finetune --from` would start from."""
    name = expand_home(source)
    if not (stored_spec(Path(name)) or stored_kind(Path(name))):
        return _without_weights(name, template)
    check_own_template(name, template)
    return open_model(Path(name))


def _without_weights(name: str, template: str | None) -> StoredModel:
    """Opens a Hugging Face model. For most causal models it downloads only the config and the tokenizer."""
    if template:
        given_template(template, {})  # reports a mistyped template before any download
    outline = outline_of(name, template)
    spec = outline.spec(wrapped=False) if outline.is_causal else None
    if spec is None or not spec.traits.rotary:  # BERT and GPT-2, which are small, have tokenizers of their own kinds
        return open_hugging_face(name, styles=STYLES, template=template)
    with reading_tokenizer(outline.files, outline.config, "tokenizer.model") as loaded:
        tokenizer, layout = open_chat(outline.files, outline.config, loaded, spec.positions)
    rows = embedding_rows(outline.config, tokenizer, spec.vocab_size if spec.wrapped else None)
    weights: dict[str, Tensor] = {}
    return StoredModel(replace(spec, sample_layout=layout, vocab_size=rows), tokenizer, {}, weights.__getitem__)


def preview(
    start: StoredModel, paths: Sequence[Path], reading: ReadOptions, limit: int, system: str | None = None
) -> Inspection:
    """Returns the first `limit` replies of the files. All are prepared, since the defaults depend on all."""
    with tempfile.TemporaryDirectory(prefix="megaplato-") as scratch, _without_advice():
        run = RunFolder(Path(scratch))
        write_model(replace(start, shapes={}, evaluator=None), run.imported_model)
        reading = replace(reading, tokenizer=start.tokenizer)
        prepare_files({"train": paths}, run.corpus, None, CorpusRecipe(reading, test_share=TEST_SHARE))
        config = finetune_config(run.imported_model, run, LoraConfig(), given={}, saved={}, on_cpu=True)
        choose_system(config.data, system, is_key_given=False, saved={})
        layout, corpus = config.data.sample_layout, Corpus(run.corpus)

        counts = {split: len(nodes) for split, nodes in corpus.replies.items()}
        nodes = np.sort(np.concatenate([*corpus.replies.values()]))[: max(limit, _SURVEYED)].tolist()
        fed = dict(_fed(corpus, nodes, layout))
        entries = entries_of(corpus, nodes)
        left_out = Counter(
            why_no_sample(entry.utterance, layout, corpus.tokenizer)
            for node, entry in zip(nodes, entries, strict=True)
            if node not in fed
        )
        split_of = {node: split for split in SPLITS for node in corpus.replies[split].tolist()}
        named = _with_names(entries[:limit], paths, reading, corpus)
        shown = [
            InspectedReply(entry, fed.get(node), split_of[node]) for node, entry in zip(nodes, named, strict=False)
        ]
        lacking_tools = read_report(run.corpus)["replies_lacking_tools"]
    spec = ModelSpec.of_run(config, start.spec, start.tokenizer.size)
    return Inspection(spec, start.tokenizer, shown, counts, len(nodes), left_out, lacking_tools)


@contextmanager
def _without_advice() -> Iterator[None]:
    """Hides the log lines that name the temporary folder, or options that `inspect` does not have."""
    loggers = [logging.getLogger(f"megaplato.{name}") for name in ("data.threads.index", "ingest.preparing.splits")]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger in loggers:
            logger.disabled = False


def _fed(corpus: Corpus, nodes: list[int], layout: SampleLayout) -> Iterator[tuple[int, Sample]]:
    """Narrows the corpus to these replies, and yields each one that is trained on with its sample."""
    needed = set(nodes)  # and their ancestors, since where a context is cut depends on the replies above
    for node in nodes:
        for ancestor in corpus.ancestors(node):
            if ancestor in needed:
                break
            needed.add(ancestor)
    corpus.replies = {split: own[np.isin(own, list(needed))] for split, own in corpus.replies.items()}
    samples = samples_for(Mixture([[corpus]]), layout)
    for split in SPLITS:
        for key in samples.keys(split, np.arange(samples.size(split))).tolist():
            yield from zip(samples.replies_in(key), samples.samples_in(key, layout), strict=False)  # or skipped


def _with_names(
    entries: list[DialogueEntry], paths: Sequence[Path], reading: ReadOptions, corpus: Corpus
) -> list[DialogueEntry]:
    """Returns the corpus's entries with the threads and ids of the files, whose beginning is read again for that.

    The corpus has a node for each message that it keeps, in order. Those of a pipe keep their numbers.
    """
    last = int(entries[-1].id)
    reading = replace(reading, redact=None, strips_texts=not isinstance(corpus.tokenizer, ChatTokenizer))
    kept: list[DialogueEntry] = []
    with silenced():
        files = DialogueFiles(paths, reading)
        if all(file.size is not None for file in files.inputs):
            messages = linked_in_memory([*islice(files, 100 * last + _SPARE_MESSAGES)], reading)
            kept = [entry for entry in linked_entries(messages) if not entry.is_blank]
    keeps_tools = isinstance(corpus.tokenizer, ChatTokenizer) and corpus.tokenizer.template.holds_tools
    if not keeps_tools:
        kept = without_tool_use(kept)
    if last >= len(kept):
        return [replace(entry, thread=entry.thread.rpartition(":")[2]) for entry in entries]
    return [replace(entry, thread=kept[int(entry.id)].thread, id=kept[int(entry.id)].id) for entry in entries]
