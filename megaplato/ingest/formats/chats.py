"""A conversation in each record, as a list of turns: OpenAI, ShareGPT, KdConv, Molweni, LCCC and their kin.

System prompts become knowledge rather than turns, so that a long context never pushes them out. A chat with tools or
reasoning first goes through `tool_turns`.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import hermes, marks, ratings, tool_turns, turn_order
from megaplato.ingest.formats.columns import CHOSEN, REJECTED, recognised
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.end_tokens import without_end_tokens
from megaplato.ingest.formats.lccc import unspaced_if_lccc
from megaplato.ingest.formats.rivals import with_rejected
from megaplato.ingest.formats.roles import ACTION, ANSWERS, ASKS, INSTRUCTS, TEXT, are_labelled, role_of
from megaplato.ingest.formats.tool_results import with_results_matched
from megaplato.ingest.formats.tools import as_tools, has_filled_nulls, without_nulls
from megaplato.ingest.values import (
    as_cell_text,
    as_knowledge,
    as_list,
    as_object,
    as_speaker,
    first_of,
    flag_of,
    list_in_cell,
    number_of,
    object_in_cell,
    plain,
    says_nothing,
)
from megaplato.text.message import NO_EXTRAS, Message

log = logging.getLogger(__name__)

# The keys that may hold each thing, as `plain` spells them, the likeliest first.
_TURNS = (
    "messages",
    "conversations",
    "conversation",
    "edus",
    "dialogue",
    "dialog",
    "turns",
    "utterances",
    "chat",
    "chatmessages",
    "contents",
)
_RARE_TURNS = {"content": "message", "log": "text"}  # Topical-Chat's and MultiWOZ's, known by a key of their turns
_SPEECH = frozenset((*TEXT, *tool_turns.CALL_KEYS))
_SPEAKER = ("name", "speaker", "from", "author", "sender", "sendername", "user", "username", "role", "agent", "creator")
_REPLY = ("response", "completion", "reply", "answer", "output", "chosen")  # a last turn that is kept apart
_SYSTEM = ("systemprompt", "systemmessage", "systeminstruction", "systeminstructions")  # other names for `system`
_TOOLS = ("tools", "functions")
_OTHERS = ("id", "system", "knowledge", "persona", "relations", "label", "ktotag", "attrs", *_SYSTEM, *marks.LOSS_FLAGS)
# The two sides of an item that is a whole exchange, as in Firefly and XTuner.
_QUESTION = ("human", "user", "input", "question", "query", "prompt", "instruction")
_ANSWER = ("assistant", "bot", "gpt", "output", "answer", "response")


def recognises(record: Record) -> bool:
    if isinstance(record.value, dict) and _is_row_of_table(record.value):
        return False
    turns = _turns_of(record.value)
    return are_labelled(turns) or (
        isinstance(turns, list) and any(is_turn(each) or _is_exchange(each) for each in turns)
    )


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    if are_labelled([record.value for record in records.opening], by_names=False):  # each record is one turn
        records = Records(file, iter([records.opening[0]._replace(value=[record.value for record in records])]))
    if unused := [key for key in _unknown_keys(records) if not file.is_target_column(key)]:
        log.info("%s: reading each record as a conversation, in order; not using %s.", file.name, ", ".join(unused))
    messages = threads(file, records, partial(parse, file))
    return unspaced_if_lccc(messages, file.reading.format, (str(record.value) for record in records.opening))


def threads(file: DialogueFile, records: Records, parse: Callable[[Record], list[Message]]) -> Iterator[Message]:
    """Makes a thread of each record of a training layout. A record may judge its last reply, or have a rival."""
    keys = dict.fromkeys([*records.names, "label", "kto_tag"])  # the first records may lack them
    verdicts = [key for key in keys if _is_verdict(file, key, records)]

    @cache
    def rater(key: str) -> ratings.Rate | None:
        """Returns what reads the thumbs under a key, if it may hold any."""
        is_worded = plain(key) == "label" and ratings.has_worded_thumbs(key, records.rows)
        is_rating = (is_worded or ratings.rating_keys((key,))) and not file.is_target_column(key)
        return ratings.rater(file, key, records.rows, in_chat=True) if is_rating else None

    def judged(record: Record) -> list[Message]:
        if sides := _sides(record.value):
            chosen = parse(record._replace(value=sides[0]))
            rejected = parse(record._replace(value=sides[1])) if sides[1]["chosen"] else chosen[:-1]
            return with_rejected(file, chosen, rejected)
        messages = parse(record)
        if not messages or not isinstance(record.value, dict):
            return messages
        for rate in filter(None, map(rater, record.value)):
            rate(messages[-1], record.value)
        for key in verdicts:
            if messages[-1].thumb is not False and (thumb := ratings.verdict_of(record.value.get(key))) is not None:
                messages[-1].thumb = thumb
            if flag_of(record.value.get(key)) is False:
                note = f"conversation(s) have 0 or false as their {key}, so their last reply is a bad one"
                file.notes.add_routine(note, record.source)
        return messages

    return threads_of_dialogues(without_end_tokens(file, file.each(records, judged)), file.reading.merge_turns)


def _sides(fields: Any) -> list[dict[str, Any]]:
    """Returns a record with each of its two answers as its `chosen`, or nothing if it has no rejected one."""
    if not isinstance(fields, dict) or not any(plain(key) in REJECTED for key in fields):
        return []
    whole = _plain_keys(fields)
    chosen, rejected = (object_in_cell(list_in_cell(first_of(whole, keys))) for keys in (CHOSEN + _REPLY, REJECTED))
    # Only a bare `rejected`, with no chosen answer beside it, may be a flag. Elsewhere "No" and 1 are answers.
    if whole.get("rejected") is not None and not isinstance(first_of(whole, CHOSEN), str | list | dict):
        if flag_of(rejected) is not None:
            return []
    elif number_of(rejected) is not None:
        rejected = str(rejected)
    if not isinstance(rejected, str | list | dict):
        return []
    if _is_whole(chosen) and isinstance(rejected, list) and rejected and not _is_whole(rejected):
        rejected = chosen[:-1] + rejected
    others = {key: value for key, value in fields.items() if plain(key) not in CHOSEN + _REPLY + REJECTED}
    turns = _turns_of(others)
    if isinstance(turns, list) and turns and (key := turns_key(others)):
        ending = chosen[-1] if isinstance(chosen, list) and chosen else chosen
        if chosen is None or (role_of(turns[-1]) in ANSWERS and _wording(turns[-1]) == _wording(ending)):
            others[key], chosen = turns[:-1], turns[-1:]  # they end in the chosen answer, as in ms-swift
            if isinstance(rejected, str) and role_of(turns[-1]):
                rejected = {"role": "assistant", "content": rejected}
    return [] if chosen is None else [others | {"chosen": chosen}, others | {"chosen": rejected}]


def _is_whole(turns: Any) -> bool:
    """Returns whether these are turns that begin with a prompt, and not with an answer."""
    return isinstance(turns, list) and bool(turns) and role_of(turns[0]) in ASKS + INSTRUCTS


def _is_verdict(file: DialogueFile, key: str, records: Records) -> bool:
    """Returns whether the key holds KTO's flag. A `label` with other values than 0 and 1 is a class."""
    if plain(key) not in ("label", "ktotag") or file.is_target_column(key):
        return False
    cells = [row.get(key) for row in records.rows]
    return any(cell is False for cell in cells) or all(
        says_nothing(cell) or flag_of(cell) is not None for cell in cells
    )


def turns_key(fields: dict[str, Any]) -> str | None:
    """Returns the key under which a record would have its list of turns."""
    keys = {plain(key): key for key, value in fields.items() if value is not None}
    for name in _TURNS:
        if name in keys:
            return keys[name]
    if fields.keys() == {"id", "data"} and isinstance(fields["data"], list):  # UltraChat
        return "data"
    if isinstance(turns := fields.get("original"), list) and turns and isinstance(turns[0], list):  # ABCD
        return "original"
    for name, text in _RARE_TURNS.items():
        turns = fields.get(name)
        if isinstance(turns, list) and turns and isinstance(turns[0], dict) and text in turns[0]:
            return name
    return None


def without_opening(turns: list[Any], opening: list[Any]) -> list[Any]:
    """Returns the turns that go beyond the opening, which preference data often repeats."""
    is_repeated = [*map(_wording, turns[: len(opening)])] == [*map(_wording, opening)]
    is_echo = turns and opening and role_of(turns[0]) in ANSWERS and role_of(opening[0]) in ASKS
    return turns[len(opening) :] if is_repeated and not is_echo else turns


def _wording(turn: Any) -> str:
    return str(first_of(_plain_keys(turn), TEXT) if isinstance(turn, dict) else turn).strip()


def _is_row_of_table(fields: dict[str, Any]) -> bool:
    """Returns whether the record is itself a message or a pair, and its list of turns is only a history."""
    if (key := turns_key(fields)) is None or (plain(key) in _TURNS and isinstance(fields[key], list)):
        return False
    others = recognised(fields.keys() - {key})
    return "text" in others or others >= {"context", "response"}


def _turns_of(value: Any) -> Any:
    """Returns what a record has where a list of turns would be. A record may also be that list itself."""
    if not isinstance(value, dict):
        return value
    return list_in_cell(value[key]) if (key := turns_key(value)) else None


def _is_exchange(item: Any) -> bool:
    if not isinstance(item, dict) or is_turn(item):
        return False
    keys = _plain_keys(item).keys()
    return not keys.isdisjoint(_QUESTION) and not keys.isdisjoint(_ANSWER)


def _turns_in(item: Any) -> list[Any]:
    if isinstance(item, list) and len(item) == 2:
        return [{"from": item[0], "text": "" if item[0] == ACTION else item[1]}]
    if not _is_exchange(item):
        return [item]
    fields = _plain_keys(item)
    question = first_of(fields, _QUESTION)
    if fields.get("instruction") and "input" in fields:
        question = f"{fields['instruction']}\n{fields['input'] or ''}"
    said = {"system": first_of(fields, ("system", *_SYSTEM)), "user": question, "assistant": first_of(fields, _ANSWER)}
    return [{"role": role, "content": text} for role, text in said.items() if text not in (None, "")]


def wraps_table(chat: Any) -> bool:
    """Returns whether a file's only record holds rows that need not answer each other in the order given.

    Messages with times, threads or parents are such rows. So are exchanges, except those of one `conversation`.
    """
    turns = _turns_of(chat)
    if any(map(_is_exchange, turns)):
        return not (isinstance(chat, dict) and turns_key(chat) == "conversation")
    keys = {key for turn in turns if isinstance(turn, dict) for key in turn}
    if isinstance(chat, dict) and first_of(_plain_keys(chat), ("system", *_SYSTEM)):  # a table would lose it
        return "thread" in recognised(keys)
    is_rare = isinstance(chat, dict) and turns_key(chat) in _RARE_TURNS
    return bool(recognised(keys) & {"time", "thread", "parent"}) or (is_rare and "turn" in recognised(keys))


def _plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in fields.items()}


def is_turn(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and any(plain(key) in _SPEECH for key in value))


def _unknown_keys(records: Records) -> list[str]:
    """Returns the keys of the first conversations, and of their turns, that mean nothing here."""
    turns = [turn for record in records.opening if recognises(record) for turn in _turns_of(record.value)]
    keys = dict.fromkeys([*records.names, *(key for turn in turns if isinstance(turn, dict) for key in turn)])
    known = (
        *_TURNS,
        *_RARE_TURNS,
        "original",
        *TEXT,
        *_SPEAKER,
        *_REPLY,
        *CHOSEN,
        *REJECTED,
        *_QUESTION,
        *_ANSWER,
        *_OTHERS,
        *_TOOLS,
        *tool_turns.KEYS,
    )
    return [key for key in keys if plain(key) not in known and not ratings.rating_keys((key,))]


def parse(file: DialogueFile, record: Record) -> list[Message]:
    whole = _plain_keys(record.value) if isinstance(record.value, dict) else {}
    turns = [turn for item in as_list("the conversation", _turns_of(record.value)) for turn in _turns_in(item)]
    if reply := first_of(whole, _REPLY):
        listed = list_in_cell(reply) if not record.is_typed else reply
        turns += without_opening(listed, turns) if isinstance(listed, list) else [reply]
    turns = [{"text": turn} if isinstance(turn, str) else _plain_keys(as_object("a turn", turn)) for turn in turns]
    parents = turn_order.linked(whole["relations"], len(turns)) if "relations" in whole else None
    keeps_blanks = parents is not None  # Molweni's links count every turn
    parents = turn_order.named_parents(turns) if parents is None else parents
    if parents is None and file.reading.format is None:
        turns = turn_order.in_time_order(turns)
    prompts = _system_prompts(file, whole, turns) + as_knowledge(first_of(whole, ("knowledge", "persona")))
    tools: tuple[str, ...] = ()
    has_definitions = not whole.keys().isdisjoint(_TOOLS) or any("<tools>" in prompt for prompt in prompts)
    uses_tools = has_definitions or any(map(tool_turns.needs_rewriting, turns))
    if uses_tools:
        prompts, tools, turns = _with_tools(file, whole, prompts, turns, record.source)
        turns, parents = tool_turns.rewritten(turns, parents, bool(tools))
    messages: dict[int, Message] = {}  # by their places among the turns
    speakers: list[str | None] = [None, None]
    for number, fields in enumerate(turns):
        role = role_of(fields)
        text = _text(file, fields, record.source)
        extras = fields.get(tool_turns.EXTRAS, NO_EXTRAS)
        is_marked = not marks.ANY.isdisjoint(fields)
        if role in INSTRUCTS:
            prompts += file.as_prompt(text)
        elif not (keeps_blanks or text.strip() or extras.calls or extras.result_of) and first_of(fields, _SPEAKER):
            file.notes.add_routine("turn(s) have no text, and are left out", record.source)
        elif extras.result_of:
            messages[number] = utterance("", record, "tool", target=False)
            messages[number].text, messages[number].extras = text, extras
        elif not (is_marked and marks.leaves_out_note(file, record, fields, marks.note_keys(tuple(fields)))):
            speakers.append(_speaker(fields) or speakers[-2])  # with none named, it is whoever spoke two turns ago
            message = messages[number] = utterance(text, record, speakers[-1])
            message.text = file.trimmed(text)
            message.extras = NO_EXTRAS if extras == NO_EXTRAS else extras
            # A last question has them too, if its reply is yet to be written.
            is_only_context = role in ASKS and (file.reading.needs_replies or number < len(turns) - 1)
            message.tools = () if is_only_context else tools
            message.knowledge = (() if is_only_context else prompts) + _facts(fields.get("attrs") or [])
            message.thumb = None if role in ASKS else ratings.thumb_of_turn(file, fields)
            message.target = file.chooses(whole | fields) and not (is_marked and marks.is_context_only(fields))
    if not messages:
        file.notes.add("conversation(s) have no turns", record.source)
    elif parents is not None:
        turn_order.link(messages, parents)
    return with_results_matched(file, list(messages.values())) if uses_tools else list(messages.values())


def _with_tools(
    file: DialogueFile, whole: dict[str, Any], prompts: tuple[str, ...], turns: list[turn_order.Turn], source: str
) -> tuple[tuple[str, ...], tuple[str, ...], list[turn_order.Turn]]:
    """Returns the prompts, the definitions of the tools and the turns. A system prompt gives up those that it holds."""
    instructions = [turn for turn in turns if role_of(turn) in INSTRUCTS]
    listed = next(filter(None, (holder.get(key) for holder in (whole, *instructions) for key in _TOOLS)), None)
    if file.is_parquet or has_filled_nulls(listed):
        listed = without_nulls(listed)
        turns = [{key: without_nulls(value) for key, value in turn.items()} for turn in turns]
    try:
        tools = as_tools(listed)
    except ValueError:
        if "{" in str(listed):  # and so is no mere list of names
            raise
        file.notes.add("conversation(s) have tools that are no definitions of functions, and are not used", source)
        tools = ()

    def without_tools(prompt: str) -> str:
        nonlocal tools
        rest, held = hermes.without_tools(prompt)
        if held:
            file.notes.add_routine("system prompt(s) define tools in tags, which the chat template now writes", source)
        tools = tools or held
        return rest

    prompts = tuple(filter(None, map(without_tools, prompts)))
    turns = [
        turn | {"content": without_tools(_text(file, turn, source))} if role_of(turn) in INSTRUCTS else turn
        for turn in turns
    ]
    return prompts, tools, turns


def _system_prompts(file: DialogueFile, whole: dict[str, Any], turns: list[dict[str, Any]]) -> tuple[str, ...]:
    """Returns the system prompts that a record has beside its turns, unless a turn repeats them."""
    if whole.get("system") or not (prompt := first_of(whole, _SYSTEM)):
        return file.prompts_in(whole.get("system"))
    if isinstance(prompt, dict):  # Gemini's is a turn
        prompt = file.text_of(first_of(prompt, TEXT), file.name)
    is_repeated = any(role_of(turn) in INSTRUCTS and _wording(turn) == _wording(prompt) for turn in turns)
    return () if is_repeated else file.prompts_in(prompt)


def _speaker(fields: dict[str, Any]) -> str | None:
    """Returns the turn's role and its speaker's name, so that --target-speaker finds either."""
    role = as_speaker(fields.get("role"))
    name = as_speaker(first_of(fields, _SPEAKER))
    if role and name and role != name:
        return f"{role} {name}"
    return role or name or None


def _text(file: DialogueFile, fields: dict[str, Any], source: str) -> str:
    if _SPEECH.isdisjoint(fields):
        raise ValueError(f"a turn has no text. Its keys are: {', '.join(fields) or 'none'}")
    return file.text_of(first_of(fields, TEXT), source)


def _facts(attributes: Any) -> tuple[str, ...]:
    """Returns KdConv's triples, each as a sentence of knowledge."""
    triples = (as_object("each of attrs", each) for each in as_list("attrs", attributes))
    return tuple(
        " ".join(as_cell_text(key, each.get(key)) for key in ("name", "attrname", "attrvalue")) for each in triples
    )
