"""Zips and workbooks."""

import io
import zipfile
from datetime import datetime

import openpyxl
import pytest
from trees import pairs

from megaplato.data.corpus import Corpus
from megaplato.errors import UserError
from megaplato.ingest.containers import archives
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing import spooling
from megaplato.ingest.preparing.prepare import prepare

CHAT = "[05/03/2024, 20:00:01] Al: a\n[05/03/2024, 20:01:09] Bo: b\n"


def packed(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_zips_pictures_and_hidden_files_draw_no_warning(read, capfd):
    picture = b"\xff\xd8\xff\xe0\0\x10JFIF\0" + bytes(range(256)) * 40
    members = {"_chat.txt": CHAT, "1.jpg": picture, "__MACOSX/._chat.txt": "x", ".DS_Store": "x", "empty/": ""}
    messages = read(packed(members))
    assert pairs(messages) == [("a", "b")] and messages[0].source.endswith("file/_chat.txt, line 1")
    assert "warning" not in capfd.readouterr().err


def test_a_workbook_reads_as_its_csv_does(read, capfd):
    rows = [(7.0, datetime(2024, 2, 1, 9), "Al", 'Café, "你好"\n\tmore'), (7, datetime(2024, 1, 2, 9), "Bo", 42)]
    book = workbook(chats=[["Our chats"], [], ["Chat", "Sent at", "Who", "Text"], *rows])
    table = 'chat,time,who,text\n7,2024-02-01 09:00,Al,"Café, ""你好""\n\tmore"\n7,2024-01-02 09:00,Bo,42\n'
    expected = [(each.speaker, each.text, each.parent is None) for each in read(table)]
    for content in book, packed({"in/book.xlsx": book}):
        assert [(each.speaker, each.text, each.parent is None) for each in read(content, encoding="cp1252")] == expected
    assert "warning" not in capfd.readouterr().err


def merged_workbook(rows, top=1, left=1):
    """A cell that holds ^ is merged with the one above."""
    book = openpyxl.Workbook()
    for column, cells in enumerate(zip(*rows, strict=True), left):
        for row, cell in enumerate(cells, top):
            if cell != "^":
                book.active.cell(first := row, column, cell)
            elif cells[row - top + 1 :][:1] != ("^",):
                book.active.merge_cells(None, first, column, row, column)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(("top", "left"), [(1, 1), (3, 2)])
def test_cells_that_are_merged_over_rows_hold_for_each(read, top, left):
    rows = [["Chat", "Message", None, "Tag"], ["^", "Who", "Text", "^"], [1, "Al", "a", "x"], ["^", "^", "b", "y"]]
    rows += [["^", "^", "^", "z"], ["^", "Bo", "c", "^"], ["^"] * 4, [2, "Bo", "d", None], ["^", "Al", "e", None]]
    table = "chat,who,text\n1,Al,a\n1,Al,b\n1,Bo,c\n2,Bo,d\n2,Al,e\n"
    merged, plain = ([each.to_json() for each in read(saved)] for saved in (merged_workbook(rows, top, left), table))
    assert merged == plain


def test_of_two_tiers_that_both_have_known_names_the_lower_counts(read):
    rows = [["Ticket", "", "Content"], ["Conversation ID", "Speaker", "Message"], ["1", "Al", "a"], ["1", "Bo", "b"]]
    for saved in merged_workbook(rows), "\n".join(map(",".join, rows)):
        assert [(each.speaker, each.text) for each in read(saved)] == [("Al", "a"), ("Bo", "b")]


def test_a_question_or_an_answer_may_be_merged_under_a_title(read):
    rows = [["FAQ", None, None], ["question", "answer", "Review"], ["^", "^", "by"]]
    rows += [["a", "b", "x"], ["^", "c", "x"], ["^", "^", "y"], ["d", "^", "x"]]
    assert pairs(read(merged_workbook(rows))) == [("a", "b"), ("a", "c"), ("d", "c")]


def test_sheets_are_files_of_their_own(read, capfd):
    sheets = {name: [["question", "answer"], ["q", name]] for name in ("train", "test", "hidden")}
    assert {(each.text, each.split) for each in read(workbook(**sheets)) if each.parent} == {
        ("train", "train"),
        ("test", "test"),
    }
    assert "1 hidden sheet(s) are not read" in capfd.readouterr().err


def test_one_sheet_can_be_named(tmp_path):
    (tmp_path / "book").write_bytes(
        workbook(**{name: [["question", "answer"], ["q", name]] for name in ("one", "two")})
    )
    assert pairs(list(DialogueFiles([tmp_path / "book/two"]))) == [("q", "two")]
    with pytest.raises(UserError, match="It has: Sheet, one, two"):
        DialogueFiles([tmp_path / "book/three"])


def test_an_archive_beside_its_copy_is_not_read_twice(tmp_path):
    table = "question,answer\na,b\n"
    (tmp_path / "data.csv").write_text(table)
    (tmp_path / "download.zip").write_bytes(packed({"data.csv": table}))
    (tmp_path / "data.xlsx").write_bytes(workbook(s=[["question", "answer"], ["a", "b"]]))
    assert pairs(list(DialogueFiles([tmp_path]))) == [("a", "b")]


def test_an_id_that_a_workbook_has_rounded_is_refused(read):
    with pytest.raises(UserError, match="a spreadsheet has rounded the id"):
        read(workbook(tweets=[["id", "parent", "text"], [1.19237e17, None, "a"]]))


def test_workers_read_the_members_of_a_zip(tmp_path, monkeypatch, corpus):
    (tmp_path / "all.zip").write_bytes(packed({"a.txt": CHAT, "b.xlsx": workbook(s=[["q", "a"], ["c", "d"]])}))
    prepare({"train": DialogueFiles([tmp_path / "all.zip"])}, tmp_path / "alone", corpus.tokenizer)
    monkeypatch.setattr(spooling, "BYTES_FOR_WORKERS", 8)
    monkeypatch.setattr(spooling, "cores", lambda: 2)
    prepare({"train": DialogueFiles([tmp_path / "all.zip"])}, tmp_path / "together", corpus.tokenizer)
    assert Corpus(tmp_path / "alone").fingerprint == Corpus(tmp_path / "together").fingerprint


@pytest.mark.parametrize("name", ["../chat.txt", "a/../../chat.txt", "/chat.txt", "..\\chat.txt", "C:\\chat.txt"])
@pytest.mark.parametrize("other", ["chat.txt", "xl/workbook.xml"])
def test_a_path_outside_the_archive_is_refused(read, name, other):
    with pytest.raises(UserError, match="names a path outside itself"):
        read(packed({other: CHAT, name: CHAT}))


@pytest.mark.parametrize("name", ["chat.txt", "xl/workbook.xml"])
def test_an_archive_that_expands_too_far_is_refused_unopened(read, monkeypatch, name):
    content = packed({name: b" " * (archives.ALWAYS_ALLOWED + 1)})
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(UserError, match="expands past its limit of 100,000,000 bytes"):
        read(content)


def test_a_sheet_that_is_too_large_in_other_ways_is_refused(read, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "far apart"
    book.save(content := io.BytesIO())
    with pytest.raises(UserError, match="Cell limit exceeded"):
        read(content.getvalue())
    monkeypatch.setattr(archives, "MAX_WORKBOOK", 100_000)
    with pytest.raises(UserError, match="expands past its limit of 100,000 bytes"):
        read(workbook(shared=[["x" * 10_000]] * 20))


def test_damaged_locked_and_other_archives_are_named(read):
    content = packed({"chat.txt": CHAT * 50})
    locked = bytearray(content)
    locked[content.index(b"PK\x01\x02") + 8] |= 1
    for broken, complaint in [
        (content[:-30], "cannot be read as a zip"),
        (content[:50] + bytes(8) + content[58:], "chat.txt cannot be read"),
        (bytes(locked), "has a password"),
        (packed({}), "is empty"),
        (packed({"[Content_Types].xml": "", "word/document.xml": ""}), "is a document"),
        (archives.OLD_WORKBOOK + bytes(600), "cannot be read as a zip or a workbook"),
    ]:
        with pytest.raises(UserError, match=complaint):
            read(broken)


def test_a_sheet_that_was_saved_beside_its_workbook_hides_no_other(tmp_path):
    (tmp_path / "data.csv").write_text("question;answer\nq;one\n")
    sheets = {name: [["question", "answer"], ["q", name]] for name in ("one", "two")}
    (tmp_path / "data.xlsx").write_bytes(workbook(**sheets))
    assert pairs(list(DialogueFiles([tmp_path]))) == [("q", "one"), ("q", "two")]
