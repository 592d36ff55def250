"""Each messenger's export in other locales and with other quirks than its case in tests/exports."""

import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trees import pairs, threads

from megaplato.errors import UserError

# How WhatsApp opens a line. {p} is the word for morning or afternoon, and {h} the hour on a clock of 12.
STAMPS = {
    "US": ("{t.month}/{t.day}/{t:%y}, {h}:{t:%M}\u202f{p} - ", "AM", "PM"),
    "US on iOS": ("[{t.month}/{t.day}/{t:%y}, {h}:{t:%M:%S}\u202f{p}] ", "AM", "PM"),
    "British": ("{t:%d/%m/%Y, %H:%M} - ", "", ""),
    "German": ("{t:%d.%m.%y, %H:%M} - ", "", ""),
    "German, 12 hours": ("{t:%d.%m.%y}, {h}:{t:%M} {p} - ", "vorm.", "nachm."),
    "Dutch on iOS": ("[{t:%d-%m-%Y %H:%M:%S}] ", "", ""),
    "Spanish": ("{t:%d/%m/%y} {h}:{t:%M} {p} - ", "a.\xa0m.", "p.\xa0m."),
    "Finnish": ("{t.day}.{t.month}.{t.year} klo {t:%H.%M} - ", "", ""),
    "Canadian French": ("{t:%Y-%m-%d, %H h %M} - ", "", ""),
    "Chinese": ("{t:%Y/%m/%d} {p}{h}:{t:%M} - ", "上午", "下午"),
    "Chinese on iOS": ("[{t.year}/{t.month}/{t.day} {p}{h}:{t:%M:%S}] ", "上午", "下午"),
    "Korean": ("{t.year}. {t.month}. {t.day}. {p} {h}:{t:%M} - ", "오전", "오후"),
    "Arabic": ("\u200f{t.day}\u200f/{t.month}\u200f/{t.year}، {h}:{t:%M} {p} - ", "ص", "م"),
    "iOS of 2016": ("{t:%d.%m.%Y, %H:%M:%S}: ", "", ""),
    "Indian English": ("{t:%d/%m/%y}, {h}:{t:%M} {p} - ", "in the morning", "in the afternoon"),
    "Vietnamese": ("{t:%H:%M, %d/%m/%Y} - ", "", ""),
    "Canadian French on iOS": ("[{t:%Y-%m-%d %H h %M min %S s}] ", "", ""),
    "WhatsApp Web": ("[{t:%H:%M, %d/%m/%Y}] ", "", ""),
}


def stamp(locale, time):
    form, morning, afternoon = STAMPS[locale]
    text = form.format(t=time, h=time.hour % 12 or 12, p=afternoon if time.hour > 11 else morning)
    return text.translate(str.maketrans("0123456789", "٠١٢٣٤٥٦٧٨٩")) if locale == "Arabic" else text


@pytest.mark.parametrize("locale", STAMPS)
def test_whatsapp_in_each_locale(read, locale):
    start = datetime(2024, 3, 4, 11, 50)
    minutes = 0, 20, 300, 700, 740, 3000, 3001  # over noon and midnight, with two long silences
    said = ["Zoë: a", "\u202a+49\xa0151 234\u202c: b: c\n\nd", "Zoë: e", "Zoë: f", "~\u202f小满: g", "Zoë: h", "Al: i"]
    log = "".join(f"{stamp(locale, start + timedelta(minutes=m))}{s}\n" for m, s in zip(minutes, said, strict=True))
    messages = read(f"{stamp(locale, start)}Zoë added Al\n{log}")
    assert threads(messages) == [["a", "b: c\n\nd", "e"], ["f", "g"], ["h", "i"]]
    assert {message.speaker for message in messages} == {"Zoë", "+49 151 234", "小满", "Al"}


@given(
    st.sampled_from(sorted(STAMPS)),
    st.datetimes(datetime(2015, 1, 1), datetime(2030, 1, 1)),
    st.lists(st.integers(0, 1500), min_size=1, max_size=8),
)
def test_whatsapp_is_cut_where_its_true_times_say(read_often, locale, start, pauses):
    time = start.replace(second=0)
    log, expected = f"{stamp(locale, time)}Al: first\n", [["first"]]
    for number, pause in enumerate(pauses):
        time += timedelta(minutes=pause)
        log += f"{stamp(locale, time)}Bo: text {number}\n"
        if pause > 360:
            expected.append([])
        expected[-1].append(f"text {number}")
    assert threads(read_often(log)) == expected


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("Al: <Medien ausgeschlossen>", None),
        ("Al: <省略多媒体文件>", None),
        ("Al: \u200eIMG-20240304-WA0001.jpg (Datei angehängt)\nour view", "our view"),
        ("Al: plan.pdf (file attached)", None),
        ("Al: <attached: 00000012-PHOTO-2024-03-04-09-02-40.jpg>", None),
        ("Al: This message was deleted", None),
        ("Al: Se eliminó este mensaje.", None),
        ("Al: null", None),
        ("Al: UMFRAGE:\nWann?\nOPTION: Heute (1 Stimme)", None),
        ("Al: location: https://maps.google.com/?q=1.5,2.5", None),
        ("Al: at ten <This message was edited>", "at ten"),
        ('Al changed the subject from "Trip" to "Trip: May"', None),
        ("Trip: Messages to this group are now secured with end-to-end encryption.", None),
        ("Al: <3 you all >", "<3 you all >"),
        ("Al: <div>", "<div>"),
        ("Al: see example.com (it is good)", "see example.com (it is good)"),
        ("Al: \u200fשלום", "שלום"),
        ("Al: he wrote\n[04/03/2024, 09:00:00] Cy: no", "he wrote\n[04/03/2024, 09:00:00] Cy: no"),
        ("Al: a table:\nname,message\nx,y", "a table:\nname,message\nx,y"),
    ],
)
def test_what_android_writes_itself(read, written, typed):
    messages = read(f"04/03/24, 09:00 - Bo: before\n04/03/24, 09:01 - {written}\n04/03/24, 09:02 - Bo: after\n")
    assert threads(messages) == [list(filter(None, ["before", typed, "after"]))]


def test_what_ios_writes_itself(read, capfd):
    said = [
        "[04.03.24, 09:00:00] Reise: \u200eNachrichten und Anrufe sind Ende-zu-Ende-verschlüsselt.",
        "[04.03.24, 09:00:00] Al: Wohin? \u200e<Diese Nachricht wurde bearbeitet.>",
        "\u200e[04.03.24, 09:00:00] Bo: \u200eBild weggelassen",
        "\u200e[04.03.24, 09:00:00] Bo: Siehe bahn.de \u200eBild weggelassen",
        "\u200e[04.03.24, 09:00:00] Bo: Plan.pdf • \u200e3 Seiten \u200eDokument weggelassen",
        "[04.03.24, 09:00:00] Bo: \u200eSprachanruf, \u200e2 Min.",
    ]
    assert pairs(read("\r\n".join(said))) == [("Wohin?", "Siehe bahn.de")]
    errors = capfd.readouterr().err
    assert "2 notice(s)" in errors and "2 picture(s)" in errors and "warning" not in errors


def test_two_exports_of_one_whatsapp_chat_overlap_and_two_chats_do_not(folder):
    log = [f"04/03/24, 09:{n:02} - {'AB'[n % 2]}l: text {n}\n" for n in range(40)]
    other = "04/03/24, 09:00 - Al: text 0\n04/03/24, 09:01 - Cy: other\n"
    found = threads(folder({"old": "".join(log[:30]), "new": "".join(log), "other": other}))
    assert found == [[f"text {n}" for n in range(40)], ["text 0", "other"]]


def test_a_programs_log_is_no_chat(read):
    for log in "2024-03-04 09:00:00 - app - INFO - Rows: 2\n", "INFO:root:started\nERROR:root:stopped\n":
        with pytest.raises(UserError, match="no dialogue format"):
            read(log * 2)


def telegram(id_, text, **more):
    return {"id": id_, "type": "message", "date": "2024-03-05T10:00:00", "from": "Al", "text": text} | more


def test_telegram_with_notices_styled_text_and_one_kind_of_date(read):
    only_unix = telegram(
        4, [{"type": "bold", "text": "Ye"}, {"type": "italic", "text": "s"}], date_unixtime="1709600000"
    )
    del only_unix["date"]
    said = [
        {
            "id": 1,
            "type": "service",
            "date": "2024-03-05T10:00:00",
            "actor": "Al",
            "action": "create_group",
            "text": "",
        },
        telegram(2, ["See ", {"type": "link", "text": "this"}, "?"]),
        telegram(3, "", photo="photos/1.jpg"),
        only_unix,
        telegram(5, "Nice", reply_to_message_id=3, **{"from": None, "from_id": "user9"}),
        telegram(6, "News", forwarded_from="Paper", reply_to_message_id=2, reply_to_peer_id="channel1"),
        telegram(7, "Next day", date="2024-03-06T10:00:00"),
        telegram(8, "Late answer", date="2024-03-06T10:01:00", reply_to_message_id=2),
    ]
    messages = read(json.dumps({"name": "Club", "id": 1, "messages": said}))
    assert pairs(messages) == [("See this?", "Yes"), ("Yes", "Nice"), ("Nice", "News"), ("See this?", "Late answer")]
    assert messages[2].speaker == "user9" and [each.text for each in messages if not each.target] == ["News"]


def test_telegram_keeps_chats_and_topics_apart(read):
    topics = [telegram(n, "", type="service", action="topic_created") for n in (1, 2)]
    said = [telegram(n, text, reply_to_message_id=to) for n, text, to in [(3, "a", 1), (4, "x", 2), (5, "b", 3)]]
    forum = {"id": 1, "messages": [*topics, *said, telegram(6, "y", reply_to_message_id=2)]}
    unnamed = [{"messages": [telegram(1, one), telegram(2, two)]} for one, two in ("cd", "ef")]
    account = {
        "contacts": {"list": [{"first_name": "Al"}]},
        "chats": {"list": [forum]},
        "left_chats": {"list": unnamed},
    }
    assert threads(read(json.dumps(account))) == [["a", "b"], ["x", "y"], ["c", "d"], ["e", "f"]]


def test_discords_older_json(read):
    def message(id_, text, kind="Default", **more):
        time = f"2021-05-02T18:0{id_}:07+00:00"
        return {"id": str(id_), "type": kind, "timestamp": time, "content": text, "author": {"name": "al"}} | more

    said = [
        message(1, "Joined the server.", "GuildMemberJoin"),
        message(2, "a"),
        message(3, "Pinned a message.", "ChannelPinnedMessage", reference={"messageId": "2"}),
        message(4, "Pinned a message."),
        message(5, "c", reference={"messageId": "2"}),
        message(6, "d", "Reply", reference={"messageId": None}),
    ]
    export = json.dumps({"guild": {}, "channel": {"id": "5"}, "messages": said})
    assert pairs(read(export)) == [("a", "Pinned a message."), ("a", "c"), ("c", "d")]


def test_discords_older_csv(read):
    rows = [("02-May-21 11:58 PM", "a"), ("02-May-21 11:59 PM", "Started a call that lasted 1,024 minutes.")]
    rows += [("03-May-21 12:01 AM", "Added salt to the soup."), ("03-May-21 12:01 PM", "c")]
    table = "AuthorID;Author;Date;Content;Attachments\n" + "".join(f'1;al#1;{date};"{text}";\n' for date, text in rows)
    assert threads(read(table)) == [["a", "Added salt to the soup."], ["c"]]


def test_slack_over_days_and_channels(folder, capfd):
    def message(seconds, text, **more):
        return {"type": "message", "user": "U1", "ts": f"{1710000000 + seconds}.000100", "text": text} | more

    root = "1710000000.000100"
    messages = folder(
        {
            "users.json": [{"id": "U1", "name": "al"}, {"id": "U2", "name": "bo"}],
            "channels.json": [{"id": "C1", "name": "dev"}],
            "dev/2024-03-09.json": [
                message(0, "<@U2> is 1 &lt; 2? <!here>", thread_ts=root),
                message(1, "<@U2> has joined the channel", subtype="channel_join"),
                {"type": "message", "subtype": "bot_message", "ts": "1710000002.000100", "text": "Build passed"},
                message(3, "See <https://a.example|the docs> in <#C1|dev>", subtype="file_share"),
            ],
            "dev/2024-03-10.json": [
                message(90_000, "Yes", thread_ts=root, user="U2"),
                message(90_001, "Morning"),
                message(90_002, "lost one", thread_ts="1.0"),
                message(90_003, "lost two", thread_ts="1.0"),
                message(90_004, "Hello"),
            ],
            "ops/2024-03-09.json": [message(2, "Elsewhere")],
        }
    )
    question = "@bo is 1 < 2? @here"
    expected = [(question, "See the docs in #dev"), (question, "Yes"), ("lost one", "lost two"), ("Morning", "Hello")]
    assert pairs(messages) == expected
    assert {message.speaker for message in messages} == {"al", "bo"} and "warning" not in capfd.readouterr().err


def test_instagram_in_two_files(folder):
    def chat(*said):
        messages = [
            {"sender_name": "ZoÃ© M", "timestamp_ms": 1_700_000_000_000 + ms, "content": text} for ms, text in said
        ]
        return {"participants": [{"name": "ZoÃ© M"}, {"name": "Al"}], "messages": messages}

    newer = chat((9, "“as typed”"), (9, "ä½\xa0å¥½"), (8, "Liked a message"), (7, "ZoÃ© sent an attachment."))
    older = chat((2, "Al sent a photo of the café"), (1, "first"))
    messages = folder({"zoe_1/message_1.json": newer, "zoe_1/message_2.json": older, "zoe_2/m.json": chat((3, "x"))})
    assert threads(messages) == [["first", "Al sent a photo of the café", "你好", "“as typed”"], ["x"]]
    assert {message.speaker for message in messages} == {"Zoé M"}


def test_wechatmsg_with_a_spare_cell_and_one_name_in_every_row(read):
    rows = [(1, 0, "在吗"), (10000, 0, "你撤回了一条消息"), (47, 1, "<msg/>"), (1, 1, "在")]
    table = "localId,TalkerId,Type,SubType,IsSender,CreateTime,Status,StrContent,StrTime,Sender\n"
    table += "".join(f"1,3,{kind},0,{sent},1704200000,2,{text},2024-01-02,小满,77\n" for kind, sent, text in rows)
    messages = read(table + "1,4,1,0,0,1704200000,2,别人,2024-01-02,阿禾,77\n")
    assert [(each.speaker, each.text) for each in messages] == [("小满", "在吗"), ("me", "在"), ("阿禾", "别人")]
    assert pairs(messages) == [("在吗", "在")]


def test_pywxdump_with_quotes_in_two_files(folder):
    header = "id,MsgSvrID,type_name,is_sender,talker,room_name,msg,src,CreateTime\n"
    rows = [("文本", "几点"), ("文本", "在哪"), ("系统通知", "<revokemsg/>")]
    rows += [("引用回复", "八点\n\n[引用](2024-10-04 11:40:00)小满:几点")]
    first = "".join(f'1,7E+18,{kind},0,bb,bb,"{text}",,2024/10/4 11:40\n' for kind, text in rows)
    messages = folder(
        {"bb_0_4.csv": header + first, "bb_4_5.csv": header + "1,7,文本,1,me,bb,好,,2024-10-04 11:41:00\n"}
    )
    assert pairs(messages) == [("几点", "在哪"), ("几点", "八点"), ("八点", "好")]


def test_chatgpt_with_tools_pictures_and_citations(folder, capfd):
    def node(parent, role, parts, kind="text", **more):
        content = {"content_type": kind, "parts": parts}
        return {"parent": parent, "message": {"author": {"role": role}, "content": content} | more}

    mapping = {
        "5": node(
            "4", "assistant", ['\ue200entity\ue202["a","Mild",0]\ue201【7†source】. \ue200cite\ue202turn0search1\ue201']
        ),
        "4": node("3", "tool", ["A page"]),
        "3": node("2", "assistant", ["search('Seoul')"], recipient="browser"),
        "2": node("1", "user", [{"asset_pointer": "file"}, "The weather?"], "multimodal_text"),
        "1": node("0", "user", ["About me"], "user_editable_context"),
        "0": {"parent": None, "message": None},
    }
    feedback = [{"id": "1", "conversation_id": "c", "user_id": "u", "content": "{}"}]
    files = {"conversations.json": [{"mapping": mapping}], "user.json": {"id": "u"}, "message_feedback.json": feedback}
    assert threads(folder(files)) == [["The weather?", "", "A page", "Mild."]]
    assert "warning" not in capfd.readouterr().err


def test_irc_as_irssi_writes_it(read):
    log = "--- Log opened Mon\n23:58 <@al> a\n23:59 -!- bo has joined\n23:59  * al waves\n"
    log += "00:01 < bo> al: b\n09:00 <al> c\n"
    messages = read(log)
    assert threads(messages) == [["a", "al: b"], ["c"]] and [each.speaker for each in messages] == ["al", "bo", "al"]


def test_a_column_of_chats_keeps_a_messengers_messages_apart(read):
    said = [telegram(number, text, chat_id=number % 2) for number, text in enumerate("axby")]
    assert threads(read(json.dumps(said))) == [["a", "b"], ["x", "y"]]
