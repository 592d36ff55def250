"""What counts as a private detail in one text. Every value here is made up."""

import random
import re
import string

import duckdb
import pytest

from megaplato.ingest.privacy.pii import PRIVATE_PREFILTER, QUESTIONS, find_pii, is_pii_name, masked, value_of
from megaplato.ingest.privacy.surrogates import surrogate


def random_text(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


DETAILS = {
    "email": ["ann.lee+x@mail.example.co.uk", "zoë@example.org", "123456789@qq.com", "ana@münchen.de", "li＠163.com"],
    "card": ["4111 1111 1111 1111", "5500-0000-0000-0004", "378282246310005", "3782 822463 10005"],
    "iban": ["DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432", "fr14 2004 1010 0505 0001 3m02 606"],
    "id": ["11010519491231002X", "440308199901010013", "078-05-1120", "QQ 12 34 56 C", "A123456(3)", "2341 2341 2346"],
    "phone": [
        *("+44 20 7946 0958", "(626) 555-1739", "626.555.1739", "555-7658", "06.12.34.56.78", "+4915123456789"),
        *("13661306917", "010-83288149", "138 0013 8000", "１３６６１３０６９１７", "1-800-555-0199", "030/1234567"),
        *("415–555–0134", "+33\u202f6\u202f12\u202f34\u202f56\u202f78", "8613800138000", "07700 900123", "4155550134"),
        *("+86 138-0013-8000", "0044 20 7946 0958", "400-820-8820", "+44 (0)20 7946 0958", "98765 43210"),
        "+ 1 415 555 0134",
    ],
    "key": [
        "sk-" + random_text(32, "0123456789abcdef"),
        "sk-ant-api03-" + random_text(80),
        "ghp_" + random_text(36),
        "hf_" + random_text(34, string.ascii_letters),
        "AKIA" + random_text(16, string.ascii_uppercase),
        "xoxb-1234567890-1234567890-" + random_text(24),
        f"eyJ{random_text(17)}.eyJ{random_text(30)}.{random_text(43)}",
        random_text(40),
    ],
}  # fmt: skip
IN_CONTEXT = [
    ("On 2024-03-04 <phone 020 7946 0958>", "On 04/03/2024 <phone 415 555 0134>", "at 10:30 <phone 13800138000>"),
    ("<phone 415-555-0134>x123", "<phone +1 415 555 0134> ext. 12", "微信vx<phone 13800138000>", "tel:<phone 5551234>"),
    ("my number is <phone 5551234567>", "https://wa.me/<phone 4915123456789>", "@<phone 4915123456789> hi"),
    ("<phone 010-69122591>,<phone 010-69122592>", "call <phone 13661306917> <phone 13661306918>"),
    ("<card 4111 1111 1111 1111> 123", "my card is <card 1234 5678 9012 3456>", "卡号<card 6222021234567890123>"),
    ("IBAN <iban DE00 1234 5678 9012 3456 78>", "<iban BE68 5390 0754 7034> and then more words"),
    ("my SSN is <id 078051120>", "身份证号<id 110105491231002>", "passport no. <id E12345678>"),
    ("password: <password hunter2>", "The wifi password is <password sunshine>.", "pw=<password Tr0ub4dor&3> ok?"),
    ("the password for the router is <password Blue!Sky42>, ok", "My PIN is <password 4821>", "pin <password 4821>"),
    ('the password is "<password open sesame>"', "passphrase: <password correct horse battery staple>"),
    ("I changed the password on the router to <password hunter22>", "<password hunter22> is the wifi password"),
    ("密码是<password abc123456>，别说出去", "wifi密码<password 88888888>", "密码：<password woaini>"),
    ("密码改成<password Qw12>!了", "银联<card 6212345678901234569>"),
    ("Phone=<phone 4155550134>", "me:<phone 4155550134>"),
    ("DB_PASSWORD=<password s3cr3t>", '{"password": "<password swordfish>"}', "door code is <password 1234>#"),
    ("postgres://ann:<password s3cr3t>@localhost/db", "https://x.example/?password=<password s3cr3t1>&next=1"),
    ("api key: <key 9f86d081884c7d659a2feaa0c55ad015>", "密钥是<key 9f86d081884c7d659a2f>"),
    ("Authorization: Bearer <key ab12cd34ef56gh78>",),
    ("pay the invoice with <card 4012888888881881>", "in case I'm late, <phone 07911123461>"),
    ("订单有问题找<phone 13512345683>", "<phone 13812345693>/<phone 13912345694>", "1.<phone 13812345686>"),
    ("@<phone 447700900777>", "Jim-<phone 07911123457>", "room 12 (<phone 07911123456>)", "my #<phone 4155552699>"),
    ("passport number is <id C01X00T47>", "my ni number is <id ab123456c>", "IBAN<iban NL91ABNA0417164300>"),
    ("<email dave_r @ yahoo.com>", "<email lihua66@qq。com>", "https://x.example/?to=<email bob%40corp.com>"),
    ("password is <password dragonfly>", "the password is <password marmalade> for the guest network"),
    ("my pin number is <password 8812>", "the code for the door is <password 7395>", "cvv <password 482>"),
    ("I changed the password. It's now <password Koala8484>", "login admin, pass <password Zebra4455>"),
    ("old password <password Hunter22> new one <password Tiger2323>", "the password is <password $ummer2024>"),
    ("密码改成了<password 5791>", "密码是<password 天王盖地虎>", "门禁码<password 7412>", "提取码: <password x7k2>"),
    ("password: <password amazing>", "the password is <password elephant>"),
    ("wifi: CasaVerde / <password lemontree42>", "the door code is <password C1492X>"),
    ("password: <password $unshine>", "password: <password @lice2024>", "password: <password %Tiger23>"),
    ("password: <password !Qwerty>", "admin password is <password -Kx92mmPq>", "the password is <password ~blue42sky>"),
    ("Password: <password Lake View 2291>", "app password is <password qkzt mwhd rbxe plvn>, use that"),
    ("the password is <password correct horse battery staple>", "the password is <password Summer 2024>."),
    ("the password is <password sunshine> see you later", "the password is <password sunshine> thanks"),
    (f"seed phrase: <password {' '.join(['abandon', 'ability', 'zoo'] * 8)}>",),
    ("I changed the Disney password, it's now <password Maple_Tree>", "new password. It is now <password marmalade>"),
    ("Password is <password Tiger23>, sorry I mean <password Tiger32>", "lockbox is <password 7390>"),
    ("密码是 <password 五五六六二二三三>", "安全码<password 482>", "保险柜是<password 7741>"),
    ("激活码 <key 7KQ2M-9XW4P-3HD8R>", "工行 <card 6222 0210 0112 8473 913>"),
    ("身份证 <id 440304 1992 0815 2731>", "<id 4403 0419 9208 1527 31>", "<id 440 304 19920815 273X>"),
    ("my NI is <id jg 10 37 52 b>",),
    ("my national insurance number is <id ab 12 34 56 c>", "wife's social is <id 412 67 9035>"),
    ("-----BEGIN RSA PRIVATE KEY-----\n<key MIIEow\nIBAAKC>\n-----END RSA PRIVATE KEY-----",),
]  # fmt: skip
HARMLESS = [
    "On 2024-03-04 at 10:30, or 04.03.2024 10.30, as in 1893-1918.",
    "It costs $1234567890, or 1 250 000 euros, or 3.1415926535, or 1 234 567 €. 价格1250-1499元",
    "Ping 192.168.10.100 on 2.6.24-16-386, open 9:00-17:00, about CVE-2024-12345, at 1700000000.",
    "Order 12345678 and parcel 1234 5678 9012 3456, code AB1234567890, order 4155550134.",
    "See you @ 5 or @5pm, and read notes.txt/and more on ASP.NET/C#.",
    "My password is wrong. The password is required. Your password is stored in /etc/passwd with sha256.",
    "Enter password: <your password>. I forgot my password again. 密码是多少？我忘记密码了",
    "commit 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b, https://example.com/status/4111111111111111",
    "My password is terrible, the pin is loose, and the password is case-sensitive. 密码是WiFi的吗",
    "Reset your password on iPhone15.",
    "My password manager is Bitwarden2. Drop a pin near Terminal5.",
    "Rent is 850-1250, so call at 1400-1530.",
    "I'll pin the 2025 schedule. It was on 12 03 24 a while ago.",
    "The password is too short. My password is case sensitive. The password is working fine.",
    "password: ${DB_PASSWORD}, password=$PASSWORD, password: %s, password: ********, the password is /etc/shadow",
    "Unless your passphrase is strong in relation to the length of the key itself, it can be guessed.",
    "Seats 2021 2022 2023 2024. git@github.com has logo@2x.png.",
    "AbstractSingletonProxyFactoryBean2 is a task-oriented-thing, and the key is to keep spinning.",
]


def found(text, *question, **options):
    return [(span.kind, text[span.start : span.end]) for span in find_pii(text, *question, **options)]


def duckdb_matches(text, pattern):
    return duckdb.execute("SELECT regexp_matches(?, ?)", [text, f"(?i){pattern}"]).fetchone()[0]


@pytest.mark.parametrize(("kind", "detail"), [(kind, each) for kind in DETAILS for each in DETAILS[kind]])
def test_each_detail_is_masked_and_its_surroundings_stay(kind, detail):
    for around in "{}", "Try {}.", "({}), or not", "请联系{}谢谢":
        assert masked(around.format(detail)) == around.format(f"[{kind}]")
    assert duckdb_matches(detail, PRIVATE_PREFILTER)


@pytest.mark.parametrize("marked", [each for row in IN_CONTEXT for each in row])
def test_details_are_found_beside_other_things_and_by_their_cues(marked):
    text = re.sub(r"<\w+ ([^>]+)>", r"\1", marked)
    assert found(text) == re.findall(r"<(\w+) ([^>]+)>", marked)
    assert duckdb_matches(text, PRIVATE_PREFILTER)


@pytest.mark.parametrize("text", HARMLESS)
def test_harmless_things_stay(text):
    assert found(text) == []


@pytest.mark.parametrize(
    ("question", "answer", "details"),
    [
        ("what's the wifi password", "it's Tr0ub4dor, I think", [("password", "Tr0ub4dor")]),
        ("Anyone know the password?", "sunshine", [("password", "sunshine")]),
        ("the password is", "hunter22", [("password", "hunter22")]),
        ("wifi密码多少", "88888888", [("password", "88888888")]),
        ("What is your number?", "555 1234", [("phone", "555 1234")]),
        ("can you send me the password please", "Heron5151", [("password", "Heron5151")]),
        ("what's the door code?", "should be 9137 I think", [("password", "9137")]),
        ("what's the api key?", "5d41402abc4b2a76b9719d91", [("key", "5d41402abc4b2a76b9719d91")]),
        ("what's the wifi password?", "Lake View 2291", [("password", "Lake View 2291")]),
        ("what's the wifi password?", f"{'let me look, ' * 9}ok it's Gr00vyB4nana", [("password", "Gr00vyB4nana")]),
        ("wifi密码是多少？", f"{'等一下我去看看，' * 9}对了是 Lw3Zr9Tn88", [("password", "Lw3Zr9Tn88")]),
        ("信用卡安全码是多少？", "482", [("password", "482")]),
        ("the airline wants passport numbers", "533810472", [("id", "533810472")]),
        ("what's the wifi password?", "ask Bob tomorrow", []),
        ("What is your number?", "see https://example.com/questions/8940771/", []),
        ("did you reset the password?", "Yesterday", []),
        ("Anyone know the password?", "no idea, sorry", []),
        ("Anyone know the password?", "ann1234: ask Bo", []),
    ],
)
def test_a_question_is_the_cue_for_its_answer(question, answer, details):
    assert found(answer, question) == details and not found(answer)
    assert any(duckdb_matches(question, form) for form in QUESTIONS)


@pytest.mark.parametrize("question", ["what's the api token?", "password?", "your passport number?", "which card?"])
def test_a_question_never_hides_what_is_found_without_it(question):
    texts = [re.sub(r"<\w+ ([^>]+)>", r"\1", each) for row in IN_CONTEXT for each in row]
    for text in *texts, *(each for row in DETAILS.values() for each in row), "token:9f3c1a7be2d84c6f90ab":
        spans = find_pii(text, question)
        for alone in find_pii(text):
            assert any(span.start <= alone.start and alone.end <= span.end for span in spans), text


def test_links_and_handles_are_found_only_if_asked_for():
    links = "https://t.co/Ab1?u=a@b.co", "www.example.com", "HTTP://EXAMPLE.COM/a_(b)c", "bit.ly/3xYz"
    handles = "@105845", "@Apple_Support", "@ann.lee"
    for kind, detail in [("link", each) for each in links] + [("handle", each) for each in handles]:
        for around in "{}", "Try {}.", "({}), or not", "请联系{}谢谢":
            assert found(around.format(detail), with_public=True) == [(kind, detail)]
    assert found("@小满\u2005好的", with_public=True) == [("handle", "@小满")]
    assert found(HARMLESS[4], with_public=True) == found("www.example.com @ann") == []


def test_private_names():
    assert all(map(is_pii_name, ["+49 151 2345678", "ann@example.org", "5551234", "\u202a+1 (415) 555‑0134\u202c"]))
    assert not any(map(is_pii_name, ["Ann", "user 2", "ann_1990", "@ann", "person 12", "小满"]))
    assert not is_pii_name("720840be-e522-47ba-9e9f-143f66372673")


@pytest.mark.parametrize("kind", DETAILS)
def test_a_stand_in_keeps_the_shape_and_nothing_of_the_value(kind):
    for detail in DETAILS[kind]:
        first, second = surrogate(kind, detail, "1"), surrogate(kind, detail, "2")
        assert len(first) == len(detail) and len({value_of(kind, each) for each in (detail, first, second)}) == 3
        assert surrogate(kind, second, "1") == first  # so it does not depend on the value


def test_one_value_in_two_spellings_has_one_stand_in():
    first, second = (surrogate("phone", each, "seed") for each in ("+44 20 7946 0958", "(020) 7946-0958"))
    assert first.startswith("+44 2") and value_of("phone", first) == value_of("phone", second)


@pytest.mark.parametrize("piece", ["1 ", "1", "a", "eyJ", "password ", "pin:", "a@", "key", "密码", "-", "AB12 ", "a."])
def test_a_long_run_of_one_piece_ends(piece):
    text = piece * 20_000 + "PRIVATE KEY"
    assert all(0 <= span.start < span.end <= len(text) for span in find_pii(text, with_public=True))
