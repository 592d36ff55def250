"""A second form of each export that is text: messengers' logs, mail and subtitles."""

import base64
import gzip

import pytest
from trees import pairs, threads

from megaplato.errors import UserError

LINE = {
    "Japanese": ("[LINE] 海とのトーク履歴\n保存日時：2025/03/09 20:15", "2025/03/0{}(土)", "{:02}:05", "[スタンプ]"),
    "Chinese": ("[LINE] 與海的聊天記錄\n儲存日期：2025/3/9 20:15", "2025/03/0{}（六）", "下午0{}:05", "[貼圖]"),
    "British, 12 hours": ("Chat history in Club\nSaved on: 09/03/2025", "Sat, 0{}/03/2025", "{}:05 PM", "[Video]"),
}


@pytest.mark.parametrize("locale", LINE)
def test_line(read, capfd, locale):
    title, day, time, picture = LINE[locale]
    entries = [
        "\tBo joined.",
        "Al\ta",
        f"Bo\t{picture}",
        'Bo\t"b ""1""\n\non 3/9/2025"',
        "Al\t☎ Call time 0:12",
        'Al\t"c"',
    ]
    log = f"{title}\n\n{day.format(1)}\n" + "".join(f"{time.format(3)}\t{entry}\n" for entry in entries)
    log += f"\n{day.format(2)}\n{time.format(3)}\tBo\td\n{time.format(4)}\tAl\te\n"
    assert threads(read(log)) == [["a", 'b "1"\n\non 3/9/2025', '"c"'], ["d", "e"]]
    assert "warning" not in capfd.readouterr().err


KAKAOTALK = {
    "Android": (
        "2025년 3월 8일 오전 9:00",
        "2025년 3월 8일 {} {}, {} : {}",
        "2025년 3월 8일 오전 9:00, 다솜님이 나갔습니다.",
    ),
    "iOS": ("2025년 3월 8일 토요일", "2025. 3. 8. {} {}, {} : {}", "2025. 3. 8. 오전 9:00: 다솜님이 나갔습니다."),
    "PC": ("--------------- 2025년 3월 8일 토요일 ---------------", "[{2}] [{0} {1}] {3}", "다솜님이 나갔습니다."),
    "English PC": (
        "--------------- Saturday, March 8, 2025 ---------------",
        "[{2}] [{1} {0}] {3}",
        "Cy left this chatroom.",
    ),
    "English iOS": ("Saturday, March 8, 2025", "Mar 8, 2025 at {1} {0}, {2} : {3}", "Mar 8, 2025 at 9:00 AM: Cy left."),
}


@pytest.mark.parametrize("device", KAKAOTALK)
def test_kakaotalk(read, device):
    day, message, notice = KAKAOTALK[device]
    morning, afternoon = ("AM", "PM") if "English" in device else ("오전", "오후")
    entries = [message.format(morning, "9:00", "Al", "a : 1\nmore"), notice, day]
    entries += [message.format(morning, "11:00", "Bo", text) for text in ("사진 3장", "사진 봤어?")]
    entries += [message.format(afternoon, "12:10", "Al", "c"), message.format(afternoon, "9:00", "Bo", "late")]
    messages = read("\n".join(["Talk_2025.3.9 20:15-1.txt", "저장한 날짜 : 2025. 3. 9. 오후 8:15", "", day, *entries]))
    assert threads(messages) == [["a : 1\nmore", "사진 봤어?", "c"], ["late"]]
    assert {message.speaker for message in messages} == {"Al", "Bo"}


def test_qq_with_several_chats(read):
    def chat(title, *entries):
        rule = "=" * 64
        said = "".join(f"2025-03-08 9:0{n}:00 {name}\n{text}\n\n" for n, (name, text) in enumerate(entries))
        return f"{rule}\n消息分组:我的群聊\n{rule}\n消息对象:{title}\n{rule}\n\n{said}"

    group = [
        ("【管理员】青禾(12345)", "看[图片]这个"),
        ("系统消息(10000)", "小满加入本群"),
        ("小满<m@example.com>", "好\n\n真好"),
    ]
    log = (
        "消息记录（此消息记录为文本格式，不支持重新导入）\n\n"
        + chat("登山", *group)
        + chat("阿禾", ("阿禾", "在吗"), ("我", "在"))
    )
    for saved in log, log.encode("gb18030"):
        assert threads(messages := read(saved)) == [["看这个", "好\n\n真好"], ["在吗", "在"]]
        assert [message.speaker for message in messages] == ["青禾", "小满", "阿禾", "我"]


def test_imessage_exporter_with_tapbacks_replies_and_attachments(read):
    entries = [
        "Al\nOne\n\nTwo\nTapbacks:\nLoved by Me\n    Mar 08, 2025 10:01:00 AM\n    Me\n    A reply",
        "Me\nA reply\nThis message responded to an earlier message.",
        "+15550101\n/Users/al/Library/Messages/Attachments/0a/IMG_1.heic",
        "Al\nattachments/3/17.jpeg\nTapbacks:\nLiked by Me\n😂 by Bo\n\n\ufffcA caption\nSent with Slam",
        "Me\nMar 08, 2025 10:01:00 AM Tpyo\nEdited 5 seconds later: Typo",
        "Al\nLoved “A “Typo” here”",
        "Al\nIMG_0042.HEIC\nLoved “Up” but not “Cars”\nup.png",
    ]
    log = "Mar 08, 2025  9:59:00 AM You renamed the conversation to Club\n\n"
    log += "".join(f"Mar 08, 2025 10:0{number}:00 AM\n{entry}\n\n" for number, entry in enumerate(entries))
    assert threads(read(log)) == [["One\n\nTwo", "A reply", "A caption", "Typo", "Loved “Up” but not “Cars”\nup.png"]]


def test_supybot_with_other_zones_and_a_silence(read):
    said = [("08T23:50", "<al> a"), ("09T00:10", "* bo waves"), ("09T00:11", "<bo> b"), ("10T00:12", "<al> c")]
    assert threads(read("".join(f"2025-03-{time}:00-05:00  {text}\n" for time, text in said))) == [["a", "b"], ["c"]]


def mail(number, body, headers="", sender="al at example.org (Al)"):
    head = f"From al at example.org  Sat Mar  8 09:0{number}:00 2025\nFrom: {sender}\nMessage-ID: <{number}@x>\n"
    return f"{head}{headers}\n".encode() + (body if isinstance(body, bytes) else body.encode()) + b"\n\n"


def test_an_mbox_with_encodings_quotes_signatures_and_attachments(read):
    attachment = base64.encodebytes(bytes(13_000_000)).decode()
    mixed = '--b\nContent-Type: text/html\n\n<p>In <b>HTML</b></p><div class="gmail_quote">Al wrote</div>\n'
    mixed += f"--b\nContent-Type: image/png\nContent-Transfer-Encoding: base64\n\n{attachment}--b--"
    mails = [
        mail(
            1,
            "Caf=C3=A9 at no=\non?\n\nFrom here it is near.\n-- \nAl",
            "Content-Transfer-Encoding: quoted-printable\n",
        ),
        mail(
            2,
            "On Sat, 8 Mar 2025, Al <al@example.org>\nwrote:\n> Café at noon?\n\nDéjà vu:\n\n> near\nYes.".encode(
                "latin-1"
            ),
            "In-Reply-To: <1@x> (Al's message)\nContent-Type: text/plain; charset=iso-8859-1\n",
            "=?utf-8?q?Zo=C3=AB?= <z@example.org>",
        ),
        mail(3, mixed, 'References: <1@x>\n <2@x>\nContent-Type: multipart/mixed; boundary="b"\n'),
        mail(4, "好的\n\nFrom: Al\nSent: Saturday\nSubject: x\n\nCafé at noon?", "In-Reply-To: <1@x>\n"),
        mail(4, "好的\nthe list's footer", "In-Reply-To: <1@x>\n"),
        mail(5, "I am away", "In-Reply-To: <1@x>\nAuto-Submitted: auto-replied\n"),
        mail(6, "Buy now", "X-Gmail-Labels: Spam,Unread\n"),
        mail(7, "Another subject"),
    ]
    messages = read(gzip.compress(b"".join(mails), 1))
    question, answer = "Café at noon?\n\nFrom here it is near.", "Déjà vu:\n\nYes."
    assert pairs(messages) == [(question, answer), (answer, "In HTML"), (question, "好的")]
    assert [message.speaker for message in messages[:2]] == ["Al", "Zoë"] and len(threads(messages)) == 2


@pytest.mark.parametrize(
    ("body", "typed"),
    [
        ("I get this:\n>>> 1/0\nWhy?", None),
        ("See below.\n----- Step one -----\nInstall it.", None),
        ("Event: Party\nDate: 12 March\nBring cake.", None),
        ("Danke!\n\nVon: Al\nGesendet: Samstag\n\nquoted", "Danke!"),
        ("Yes\n\nFrom: Al\nTo: Bo\nDate: 8 March\nSubject: x\n\nquoted", "Yes"),
        ("Your train:\nFrom: Leeds\nTo: York\nDate: 7 March 2025 09:40\nSee you there.", None),
        ("Sí\n\nDe: Al <al@example.org>\nEnviado el: sábado\nPara: Bo\n\nquoted", "Sí"),
        ("好\n\n发件人: Al\n日期: 星期六\n主题: x\n\nquoted", "好"),
        ("Op 08-03-2025 om 09:00 schreef Al:\n> quoted\n3/8/25 9:30 gave:\n> quoted", "3/8/25 9:30 gave:"),
        ("Ja\nAm 8. März schrieb Al <\nal@example.org>:\n\n> quoted", "Ja"),
        ("Ja\nAl <al@example.org> schrieb am 8. März:\n> quoted", "Ja"),
        ("See this\n\nBegin forwarded message:\n\n> quoted\nWell?", "See this\n\nWell?"),
        ("Fine.\n\nOn Sat, Mar 8, 2025 at 9:05 AM Al wrote:\n\nquoted with no marks", "Fine."),
        ("好\n\nAl <al@example.org> 于2025年3月8日\n09:01写道：\n\n> quoted\n>>> older", "好"),
    ],
)
def test_what_a_mail_quotes_is_left_out_and_what_was_typed_stays(read, body, typed):
    assert threads(read(mail(1, body))) == [[typed or body]]


@pytest.mark.parametrize("separator", ["From ", "From - Sat Apr 12 2025 15:59:28", "From a 1:00 2025\n>From - Sat"])
def test_mails_are_parted_and_decoded_whatever_their_program_writes(read, separator):
    headers = "Content-Type: text/plain; charset={}\nX-Mozilla-Status: {}\n"
    mails = [("gb2312", "0001", "今天天气很好，朱镕基"), ("utf-8", "0009", "deleted"), ("unknown-8bit", "0001", "b")]
    saved = "".join(f"{separator}\nFrom: Al\n{headers.format(*each[:2])}\n{each[2]}\n\n" for each in mails)
    assert threads(read(saved.encode("gbk"))) == [["今天天气很好，朱镕基"], ["b"]]


def test_what_a_mail_only_indents_stays(read):
    body = 'Come to<blockquote style="margin:0 0 0 40px">Main St</blockquote><blockquote type="cite">When?</blockquote>'
    assert [each.text for each in read(mail(1, body, "Content-Type: text/html\n"))] == ["Come to\nMain St"]


@pytest.mark.parametrize("attribution", ['<div class="gmail_attr">Al:</div>', "Il 8/3/25 <a>Al</a> ha scritto:<br>"])
def test_answers_between_gmails_quotations_stay_and_a_forwarded_mail_does_not(read, attribution):
    quoted = '<blockquote class="gmail_quote">{}</blockquote>'.format
    wrapped = '<div class="gmail_quote gmail_quote_container">{}</div>'.format
    older = wrapped(f"{attribution}{quoted('Lunch?')}<div>Gladly.</div>")
    reply = "Hi" + wrapped(f"{attribution}{quoted('When?')}<div>At noon.</div>{quoted(older)}See you.") + "Bo"
    forward = "Look" + wrapped(f"<div class='gmail_attr'>------ Messaggio inoltrato ------</div>{quoted('a')}{reply}")
    mails = [mail(number, body, "Content-Type: text/html\n") for number, body in enumerate([reply, forward])]
    assert threads(read(b"".join(mails))) == [["Hi\nAt noon.\nSee you.\nBo"], ["Look"]]


@pytest.mark.parametrize(
    "opening",
    [
        '<div>Hi</div><div class="moz-cite-prefix">On 3/8/25 09:00, Al wrote:<br></div>',
        "<div>Hi<br>Op 08-03-2025 om 09:00 schreef Al:<br><br></div>",
        '<div class="gmail_quote"><div class="gmail_attr">On 8 March Al wrote:</div><div class="gmail_attr">Hi</div>',
    ],
)
def test_answers_below_an_html_mails_quotations_stay(read, opening):
    quoted = '<blockquote type="cite" class="gmail_quote">When?</blockquote>'
    (message,) = read(mail(1, f"{opening}{quoted}Noon.<ul>{quoted}</ul>Here.", "Content-Type: text/html\n"))
    assert message.text == "Hi\nNoon.\nHere."


def test_subtitles_that_seldom_name_a_speaker_need_the_format(read):
    vtt = "WEBVTT\n\n" + "".join(f"00:0{n}.000 --> 00:0{n}.900\n{cue}\n\n" for n, cue in enumerate(["Al: a", "b", "c"]))
    with pytest.raises(UserError, match=r"1 of its 3 subtitles name a speaker.*--format subtitles"):
        read(vtt)
    assert [each.speaker for each in read(vtt, format="subtitles")] == ["Al"] * 3


def test_a_transcript_under_dates_is_no_messengers_log(read):
    transcript = "".join(f"March {day}, 2025 10:00 AM\nAl: a{day}\nBo: b{day}\n\n" for day in (8, 9))
    assert threads(read(transcript)) == [["a8", "b8"], ["a9", "b9"]]


def test_a_typed_date_opens_no_entry(read):
    day = "--------------- 2025년 3월 8일 토요일 ---------------"
    kakaotalk = f"{day}\n[Al] [오전 9:01] a\n2025년 3월 15일 토요일\n[Bo] [오전 9:02] b\n메시지가 삭제되었습니다.\n"
    assert threads(read(kakaotalk)) == [["a\n2025년 3월 15일 토요일", "b"]]
    qq = "消息记录（）\n\n2025-03-08 9:01:02 Al\na\n2025-03-09 14:00 三楼\n\n2025-03-08 9:01:30 \nb\n"
    assert threads(read(qq)) == [["a\n2025-03-09 14:00 三楼", "b"]]


def test_a_folder_of_single_mails(folder):
    files = {"a.eml": mail(2, "b", "In-Reply-To: <1@x>\n"), "b.eml": mail(1, "a")}
    assert pairs(folder({name: each.decode().partition("\n")[2] for name, each in files.items()})) == [("a", "b")]


def test_teams_subtitles_and_srt(read):
    cues = ["<v Al B>Note: this &amp;\nthat</v>", "<v Al B>and more</v>", "<v 小满>好</v>"]
    vtt = "WEBVTT\n\nNOTE by Teams\n\n" + "".join(
        f"a1/{n}-0\n0:0:{n}.5 --> 0:0:{n}.9\n{cue}\n\n" for n, cue in enumerate(cues)
    )
    assert pairs(read(vtt, merge_turns=True)) == [("Note: this & that\nand more", "好")]
    cues = ["Dr. Al: a", "Bo: 1 < b > 0", "and more"]
    srt = "".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n},900\n{cue}\n\n" for n, cue in enumerate(cues, 1))
    said = [(each.speaker, each.text) for each in read(srt)]
    assert said == [("Dr. Al", "a"), ("Bo", "1 < b > 0"), ("Bo", "and more")]


@pytest.mark.parametrize(
    ("cues", "speakers"),
    [
        (["Al: a", "so the rule is: none", "Bo Li: b", "and more", "Al: c"], ["Al", "Al", "Bo Li", "Bo Li", "Al"]),
        (["<v Al>a</v>", "Note: none", "<v Bo>b</v>\n<v.loud Al>c</v>", "Cy: d"], ["Al", "Al", "Bo", "Al", "Cy"]),
        (["al: a", "and more", "bo de la cruz: b"], ["al", "al", "bo de la cruz"]),
        (
            ["青禾：好", "我的意思是：明天", "小满：好", "会议在10：30", "青禾：行"],
            ["青禾", "青禾", "小满", "小满", "青禾"],
        ),
        (["Al: a?\nBo Li: b\nand more"], ["Al", "Bo Li"]),
        (
            ["Al: a word from\nLondon: no", "Quick question: who?", "Bo: b", "c", "Al: d"],
            ["Al", "Al", "Bo", "Bo", "Al"],
        ),
        (["<v Al>Two things.\nFirst: Money.</v>", "<v Bo>b</v>"], ["Al", "Bo"]),
        (["- AL: a\n- BO: B", "&gt;&gt; BO: c\n>> AL: d"], ["AL", "BO", "BO", "AL"]),
        (
            ["Speaker 1: A.\nÉmile: B!\nO'Brien: C", "张三：来吗\n李四：来", "李四：好。\n第一：早"],
            ["Speaker 1", "Émile", "O'Brien", "张三", "李四", "李四"],
        ),
        (["Al: a", "b", "Guest user: C"], ["Al", "Al", "Guest user"]),
        (["Al: a", "Sam the PM: b"], ["Al", "Sam the PM"]),
        (["Sam the Man: a", "Bo: b", "c"] * 3, ["Sam the Man", "Bo", "Bo"] * 3),
    ],
)
def test_a_colon_in_speech_makes_no_speaker(read, cues, speakers):
    vtt = "WEBVTT\n\n" + "".join(f"00:0{n}.000 --> 00:0{n}.900\n{cue}\n\n" for n, cue in enumerate(cues))
    assert [each.speaker for each in read(vtt)] == speakers


@pytest.mark.parametrize(
    "content",
    [
        "WEBVTT\n\n00:01.000 --> 00:02.000\nNobody is named\n\n00:02.000 --> 00:03.000\nin a film\n",
        "2025.03.08 Saturday\n09:02 Al Lee Is it open?\n09:03 Bo Until five\n",
        "Al 2025/3/8 9:02:11\nIs it open?\n\nBo 2025/3/8 9:03:11\nUntil five\n",
        "09:02\tAl\tIs it open?\n09:03\tBo\tUntil five\n",
        "<!DOCTYPE html>\n<html><body>\n<div>Al</div>\n<div>Is it open?</div>\n</body></html>\n",
    ],
    ids=lambda content: content[:12],
)
def test_a_refusal_offers_no_format_that_would_train_on_times_or_markup(read, content):
    with pytest.raises(UserError) as refusal:
        read(content)
    assert "--format" not in str(refusal.value)
