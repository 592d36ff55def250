"""The cases in tests/exports, each of which stands for a kind of file."""

import json
import shutil

import pytest
from trees import pairs

from fixtures import ROOT
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.options import ReadOptions
from megaplato.terminal import start_logging

EXPORTS = ROOT / "tests/exports"
EXPECTED = json.loads((EXPORTS / "expected.json").read_text())
NOT_UTF8 = (".zip", ".xlsx", "stray_byte.csv", "windows_1252.csv", "korean_cp949.csv")
TEXTS = [name for name in EXPECTED if (EXPORTS / name).is_file() and not name.endswith(NOT_UTF8)]
# Their contexts have further turns.
LEARNT_ONLY = ("context_columns.csv", "loss_flags.jsonl", "parlai.txt", "tool_result_object.jsonl")


@pytest.mark.parametrize("name", EXPECTED)
def test_each_case_reads_rightly_with_no_option_and_no_warning(name, capfd):
    start_logging()
    messages = list(DialogueFiles([EXPORTS / name], ReadOptions(merge_turns=False)))
    expected = EXPECTED[name]
    found = pairs(messages, with_rejected=name.startswith(("chatgpt", "claude")))  # their retries are expected too
    if name in LEARNT_ONLY:
        found = [pair for pair in found if pair[1] in {each.text for each in messages if each.target}]
    if name == "tool_result_object.jsonl":
        expected = {"pairs": [['{"time": "13:00"}', "One o'clock."], ["Yo", "Hey"]]}
    assert sorted(found) == sorted(map(tuple, expected["pairs"]))
    assert "warning" not in capfd.readouterr().err
    if "speakers" in expected:
        assert [message.speaker for message in messages] == expected["speakers"]
    if "depth" in expected:
        assert len(messages) == expected["depth"] * len(found) and messages[0].text == "Where are you going?"
    if "knowledge_sentences" in expected:
        assert {message.knowledge for message in messages} == {("远山集 作者 沈一禾", "远山集 类型 散文")}


@pytest.mark.parametrize("name", EXPECTED)
def test_converting_a_case_loses_nothing(read, name):
    messages = list(DialogueFiles([EXPORTS / name]))
    assert read("\n".join(message.to_json() for message in messages)) == messages


@pytest.mark.parametrize("name", TEXTS)
def test_how_a_case_was_saved_does_not_matter(read, name):
    text = (EXPORTS / name).read_text("utf-8-sig")
    expected = pairs(read(text))
    for saved in text.replace("\n", "\r\n"), text.encode("utf-16"), text.rstrip("\n"), f"\ufeff\n{text}\n\n":
        assert pairs(read(saved)) == expected


def test_all_cases_together_give_what_each_gives_alone(tmp_path):
    same_ticket = "windows_1252.csv", "korean_cp949.csv"  # as stray_byte.csv has, at the same times
    cases = shutil.copytree(EXPORTS, tmp_path / "cases", ignore=shutil.ignore_patterns(*same_ticket))
    alone = [
        pair for name in EXPECTED if name not in same_ticket for pair in pairs(list(DialogueFiles([cases / name])))
    ]
    assert sorted(pairs(list(DialogueFiles([cases])))) == sorted(alone)
    packed = shutil.make_archive(tmp_path / "all", "zip", cases)
    in_inner_zip = ("Film tonight?", "Only a short one")
    assert sorted([*pairs(list(DialogueFiles([tmp_path / packed]))), in_inner_zip]) == sorted(alone)


def test_all_cases_prepare(command, tmp_path):
    code, output, errors = command("prepare", EXPORTS, "--out", tmp_path / "corpus")
    assert code == 0 and "valid: " in output and "become roots" not in errors


@pytest.mark.parametrize("name", ["line.txt", "kakaotalk.txt", "qq.txt", "imessage_exporter.txt", "irc_iso.log"])
def test_spaces_at_the_ends_of_a_logs_lines_do_not_matter(read, name):
    text = (EXPORTS / name).read_text("utf-8-sig")
    assert read(text.replace("\n", " \n")) == read(text)


@pytest.mark.parametrize("name", [name for name in TEXTS if name.endswith(".csv")])
def test_the_spelling_of_a_header_does_not_matter(read, name):
    header, rows = (EXPORTS / name).read_text("utf-8-sig").split("\n", 1)
    expected = [(each.speaker, each.text) for each in read(f"{header}\n{rows}")]
    assert [(each.speaker, each.text) for each in read(f"{header.upper().replace('_', ' ')}\n{rows}")] == expected


@pytest.mark.parametrize("name", [name for name in TEXTS if name.endswith(".tsv")])
def test_a_spreadsheets_empty_last_column_does_not_matter(read, name):
    text = (EXPORTS / name).read_text()
    assert read(text.replace("\n", "\t\n")) == read(text)
