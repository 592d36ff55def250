"""A second form of each export that is a row of data, and the options with which a user says the same."""

import json

import pytest
from trees import lines, pairs, threads

from fixtures import ROOT
from megaplato.errors import UserError
from megaplato.ingest.conditions import Condition
from megaplato.ingest.formats import exports
from megaplato.ingest.formats.rows import EXPORTS, Export, _validated

CASES = ROOT / "tests/exports"


def said(messages):
    return [(message.speaker, message.text) for message in messages]


def test_sms_with_emoji_drafts_groups_and_numbers_in_two_spellings(read):
    def mms(second, box, address, name, sender, text):
        return f"""<mms date="174142440{second}000" msg_box="{box}" address="{address}" contact_name="{name}">
          <parts><part ct="application/smil" text="&lt;smil/&gt;"/><part ct="image/png" text="null" data="AAAA"/>
            <part ct="text/plain" text="{text}"/></parts>
          <addrs><addr address="+3" type="151"/><addr address="{sender}" type="137"/></addrs></mms>"""

    backup = f"""<?xml version='1.0' encoding='UTF-8' standalone='yes' ?>
        <!--File Created By SMS Backup & Restore--><?xml-stylesheet type="text/xsl" href="sms.xsl"?>
        <smses>
        <sms address="+15550101" date="1741424400000" type="1" body="Hi &#55357;&#56832;&#10;you" contact_name="Al"/>
        <sms address="5550101" date="1741424401000" type="3" body="a draft" contact_name="Al"/>
        <sms address="5550101" date="1741424402000" type="2" body="null" contact_name="Al"/>
        <sms address="77" date="1741424403000" type="1" body="one stranger" contact_name="(Unknown)"/>
        <sms address="88" date="1741424403000" type="1" body="another&#0;" contact_name="null"/>
        <sms address="99" date="1741424403000" type="1" body="a namesake &#55357;" contact_name="Al"/>
        <sms address="5550101" date="1741424403000" type="1" body="Liked “null”" contact_name="Al"/>
        {mms(8, 1, "+1~+2", "Bo, Cy", "+2", "&#65532;")}
        {mms(7, 1, "+1~+2", "Bo, Cy", "+2", "Laughed at an image")}
        {mms(4, 1, "+15550101", "Al", "+15550101", "a caption")}
        {mms(5, 1, "+1~+2", "Bo, Cy", "+2", "all in?")}{mms(6, 2, "+1~+2", "Bo, Cy", "+3", "yes")}
        </smses>"""
    messages = read(backup)
    others = [["one stranger"], ["another"], ["a namesake \ufffd"], ["all in?", "yes"]]
    assert threads(messages) == [["Hi 😀\nyou", "null", "a caption"], *others]
    assert [message.speaker for message in messages] == ["Al", "me", "Al", "77", "88", "Al", "+2", "me"]
    with pytest.raises(UserError, match="cannot be read as XML"):
        read(backup[:-30])


def test_an_emoji_of_a_backup_may_lie_across_two_blocks(read):
    text = "😀" * 200_000
    sms = f'<sms address="1" date="1741424400000" type="1" contact_name="Al" body="{"&#55357;&#56832;" * len(text)}"/>'
    assert said(read(f"<smses >{sms}</smses>")) == [("Al", text)]


def test_xml_reads_no_other_file_and_a_folders_pictures_are_passed_over(read, folder, tmp_path):
    (tmp_path / "secret").write_text("hidden")
    entity = f'<?xml version="1.0" ?><!DOCTYPE a [<!ENTITY e SYSTEM "file://{tmp_path}/secret">]>'
    messages = read(f"{entity}<a><row><question>a</question><answer>b &e;</answer></row></a>")
    assert len(messages) == 2 and "hidden" not in messages[1].text
    picture = '<?xml version="1.0" ?><svg><text name="a">x</text><text name="b">y</text></svg>'
    assert pairs(folder({"a.svg": picture, "b.jsonl": lines({"messages": ["a", "b"]})})) == [("a", "b")]


@pytest.mark.parametrize(
    "date",
    [
        "Saturday, March {day}, 2025 at {hour}:01:10\u202fAM UTC",
        "2025年3月{day}日星期六 UTC 上午{hour}:01:10",
        "Samstag, {day}. März 2025 um 0{hour}:01:10 UTC",
    ],
)
def test_google_chat_with_threads_in_any_language(read, date):
    def message(id_, topic, text, day=8, hour=7, **more):
        fields = {"created_date": date.format(day=day, hour=hour), "topic_id": topic, "message_id": f"S/{topic}/{id_}"}
        return {"creator": {"name": f"of {id_}"}, "text": text} | fields | more

    messages = [message("a", "a", "a"), {"message_state": "DELETED", "topic_id": "x"}, message("b", "b", "b", hour=8)]
    messages += [message("c", "a", "under a", 9), message("d", "d", "next day", 9), message("e", "e", "e", 9)]
    assert pairs(read(json.dumps({"messages": messages}))) == [("a", "b"), ("a", "under a"), ("next day", "e")]


def test_a_teams_channel_as_the_admin_exports_it(read):
    def message(id_, content, root=None, kind="html", **more):
        fields = {"Id": id_, "ReplyToId": root, "MessageType": "message", "ChatId": None}
        fields |= {"CreatedDateTime": f"2025-03-0{id_}T09:00:00Z", "From": {"User": {"DisplayName": f"of {id_}"}}}
        return fields | {"Body": {"ContentType": kind, "Content": content}} | more

    first = message("1", '<div><at id="0">Al</at>&nbsp;look <emoji alt="👀"></emoji><br>here</div>')
    other = message("2", "is a <b or\nnot?", kind="text", Replies=[message("6", "<p>nested</p>", "2")])
    gone = message("4", "", "1", DeletedDateTime="2025-03-05T09:00:00Z")
    code = message("5", "<pre><code>if a:\n    b</code></pre>", "1")
    messages = read(json.dumps([code, gone, message("3", "<p>yes</p>", "1"), other, first]))
    expected = [("Al look 👀\nhere", "yes"), ("yes", "if a:\n    b"), ("is a <b or\nnot?", "nested")]
    assert pairs(messages) == expected and messages[0].speaker == "of 1"


def test_element_with_replies_threads_and_edits(read):
    def event(number, body, **relation):
        content = {"msgtype": "m.text", "body": body} | ({"m.relates_to": relation} if relation else {})
        fields = {"origin_server_ts": 1741424400000 + number, "event_id": f"${number}", "room_id": "!r"}
        return {"type": "m.room.message", "sender": f"@{number}:x", "content": content} | fields

    events = [
        event(1, "a"),
        event(2, "> a quotation\n\nb"),
        event(3, "> <@1:x> a\n> more\n\nto a", **{"m.in_reply_to": {"event_id": "$1"}}),
        event(4, "under b", rel_type="m.thread", event_id="$2"),
        event(5, "* to aa", rel_type="m.replace", event_id="$3"),
        event(6, "") | {"content": {}},
        event(7, "last"),
    ]
    quoted = "> a quotation\n\nb"
    expected = [("a", quoted), ("a", "to a"), (quoted, "under b"), ("to a", "last")]
    assert pairs(read(json.dumps({"room_name": "r", "messages": events}))) == expected


def test_mattermost_in_pages_with_threads_and_notices(read):
    def page(*posts):
        usual = {"user_id": "u", "channel_id": "c", "root_id": "", "type": "", "delete_at": 0}
        made = {
            id_: usual | {"id": id_, "create_at": 1741424400000 + ord(id_), "message": id_} | more
            for id_, more in posts
        }
        return {"order": list(made), "posts": made}

    newer = page(("f", {}), ("e", {"root_id": "a"}), ("d", {"delete_at": 1741424500000}))
    older = page(("c", {"type": "system_join_channel"}), ("b", {}), ("a", {}), ("x", {"channel_id": "other"}))
    for saved in lines(newer, older), json.dumps([newer, older]):
        assert pairs(read(saved)) == [("a", "b"), ("a", "e"), ("b", "f")]
        assert pairs(read(saved, drop_if=(Condition.parse("id=b"),))) == [("a", "e"), ("a", "f")]


def test_discourse_with_quotes_whispers_and_late_replies(read):
    def post(number, cooked, to=None, kind=1):
        fields = {"post_number": number, "reply_to_post_number": to, "post_type": kind, "topic_id": 7}
        return {"username": f"u{number}", "created_at": f"2025-0{number}-01T00:00:00Z", "cooked": cooked} | fields

    picture = '<div class="lightbox-wrapper"><a><img alt="x"><div class="meta">image 690×388 21 KB</div></a></div>'
    posts = [
        post(1, f"<p>One</p>\n{picture}<p>Two</p>"),
        post(2, "<p>a whisper</p>", kind=4),
        post(3, '<p>Thanks <img class="emoji" alt=":smile:"></p>'),
        post(4, "<p>Closed</p>", kind=3),
        post(5, '<aside class="quote"><div>u1:</div><blockquote><p>One</p></blockquote></aside><p>Why?</p>', to=1),
        post(
            6, "<p>It says</p><blockquote>\n<p>Do <b>not</b></p><blockquote>press</blockquote></blockquote>so \x1b no"
        ),
    ]
    expected = [("One\n\nTwo", "Thanks :smile:"), ("One\n\nTwo", "Why?")]
    expected.append(("Why?", "It says\n\n> Do not\n>\n> > press\nso \x1b no"))
    assert pairs(read(json.dumps({"post_stream": {"posts": posts}}))) == expected


def test_zendesks_full_export_has_a_ticket_on_each_line(read):
    def ticket(id_, *comments):
        made = [
            {
                "id": id_ * 10 + n,
                "author_id": n % 2,
                "body": text,
                "public": text != "note",
                "created_at": f"2025-03-0{n}",
            }
            for n, text in enumerate(comments, 1)
        ]
        return {"comments": made, "id": id_, "subject": "s", "description": comments[0]}

    tickets = [ticket(1, "a", "note", "b"), ticket(2, "c", "d")]
    for saved in (
        lines(*tickets),
        json.dumps({"tickets": tickets}),
        lines(*({"comments": t["comments"]} for t in tickets)),
    ):
        assert threads(read(saved)) == [["a", "b"], ["c", "d"]]
    assert threads(read(lines(tickets[0]))) == [["a", "b"]]


def test_a_group_in_sillytavern(read):
    def line(name, text, **more):
        return {"name": name, "is_user": name == "Al", "send_date": 1741424400000, "mes": text} | more

    chat = [
        line("Al", "a"),
        line("System", "help", is_system=True),
        line("Cy", "b", swipes=["no", "b"]),
        line("Di", "c"),
    ]
    expected = [("user", "a"), ("assistant Cy", "b"), ("assistant Di", "c")]
    assert said(read(lines({"chat_metadata": {}}, *chat))) == expected


def test_kakaotalks_csv_of_a_group(read):
    rows = [
        ("바다", "다솜님이 들어왔습니다."),
        ("하늘", "어서 와"),
        ("다솜", "사진"),
        ("다솜", "안녕"),
        ("바다", "ㅎㅎ"),
    ]
    table = "".join(f'2025-03-08 09:0{number}:00,"{name}","{text}"\n' for number, (name, text) in enumerate(rows))
    assert threads(read(f"Date,User,Message\n{table}")) == [["어서 와", "안녕", "ㅎㅎ"]]
    with pytest.raises(UserError, match="no known column of threads"):
        read("Date,User,Message,Peer\n" + table.replace("\n", ",x\n"))


def test_a_format_is_one_row(read, monkeypatch):
    columns = {"text": "says.words", "speaker": "by", "thread": "../room", "time": "at"}
    row = Export(name="mine", signs=["says.words", "by"], columns=columns, records="log.events", notices="by=server")
    monkeypatch.setattr(exports, "EXPORTS", (*EXPORTS, row))
    events = [{"at": -n, "by": by, "says": {"words": text}} for n, (by, text) in enumerate([("Al", "b"), ("Bo", "a")])]
    events.append({"at": 1, "by": "server", "says": {"words": "Bo left"}})
    assert pairs(read(json.dumps({"log": {"room": 1, "events": events}}))) == [("a", "b")]
    rooms = [{"events": events, "room": room} for room in (1, 2)]  # the path then crosses a list
    assert threads(read(json.dumps({"log": rooms}))) == [["a", "b"], ["a", "b"]]


@pytest.mark.parametrize(("typo", "complaint"), [({"notice": "a"}, "notice is"), ({"notices": "a=("}, "no regular")])
def test_a_typo_in_a_row_is_named(typo, complaint):
    with pytest.raises(UserError, match=f"in the row mine: .*{complaint}"):
        _validated(Export, {"name": "mine", "signs": [], "columns": {}} | typo)


def test_speakers_that_cannot_be_found_draw_a_warning(read, capfd):
    read(lines(*({"thread": 1, "who": {"alias": name}, "text": name} for name in ("Al", "Bo"))))
    assert "--column speaker=who.KEY" in capfd.readouterr().err
    read((CASES / "discourse.json").read_text().replace("username", "login"))
    assert "no username, where the format discourse has its speaker" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("element.json", "records=messages text=content.body time=origin_server_ts --drop-if=content.msgtype!=m.text"),
        ("mattermost.json", "records=posts.* thread=channel_id time=create_at"),
        ("discourse.json", "records=post_stream.posts text=cooked thread=topic_id id=post_number --html"),
        ("discourse.json", "records=post_stream.posts text=cooked id=post_number quote=reply_to_post_number --html"),
        ("teams.json", "text=body.content speaker=from.user.displayName time=createdDateTime parent= --html"),
        ("sms_backup.xml", "speaker=type thread=address time=date"),
    ],
)
def test_options_can_say_what_a_row_says(command, read, case, options):
    arguments = [each if each.startswith("--") else f"--column={each}" for each in options.split()]
    code, output, errors = command("convert", CASES / case, *arguments)
    assert code == 0, errors
    assert sorted(pairs(read(output))) == sorted(pairs(read((CASES / case).read_text())))


CHATS = [{"title": name, "entries": [{"by": {"name": by}, "says": by + name} for by in ("Al", "Bo")]} for name in "xy"]


@pytest.mark.parametrize("saved", [lines(*CHATS), json.dumps(CHATS), json.dumps({"data": {"chats": CHATS}})])
def test_each_refusal_of_an_unknown_export_leads_to_the_right_options(read, saved):
    path = "data.chats.entries" if saved.startswith('{"data"') else "entries"
    with pytest.raises(UserError, match=f"--column records={path.removesuffix('.entries')}"):
        read(saved)
    with pytest.raises(UserError, match=r"Their keys are: by\.name, says"):
        read(saved, records=path)
    columns = {"text": "says", "speaker": "by.name"}
    with pytest.raises(UserError, match=r"several lists .* --column thread=\.\."):
        read(saved, records=path, columns=columns)
    for thread in "..", "../title":
        assert pairs(read(saved, records=path, columns=columns | {"thread": thread})) == [
            ("Alx", "Box"),
            ("Aly", "Boy"),
        ]


def test_a_path_is_not_taken_for_a_key_that_is_spelt_like_it(read):
    said = [{"id": n, "by": {"name": name}, "by_name": "x", "text": name} for n, name in enumerate(("Al", "Bo"))]
    rooms = json.dumps({"rooms": {name: {"id": name, "log": said} for name in "xy"}})
    messages = read(rooms, records="rooms.*.log", columns={"thread": "../id", "speaker": "by.name"})
    assert [(each.thread, each.speaker) for each in messages] == [("x", "Al"), ("x", "Bo"), ("y", "Al"), ("y", "Bo")]
    with pytest.raises(UserError, match=r"--column records=rooms\.\*\.log"):
        read(rooms)


def test_a_path_that_would_glue_messages_together_or_leads_nowhere_is_refused(read, command, tmp_path):
    with pytest.raises(UserError, match="leads through a list"):
        read(lines(*CHATS), columns={"text": "entries.says"})
    with pytest.raises(UserError, match="holds no records at entry"):
        read(lines(*CHATS), records="entry")
    for content in "q,a\nb,c\n", "a __eou__ b __eou__\n":
        (tmp_path / "file").write_text(content)
        assert "no column or key kind, which --drop-if" in command("convert", tmp_path / "file", "--drop-if=kind=x")[2]
