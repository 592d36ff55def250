"""The page, in headless Chromium. With SCREENSHOTS=DIR, the tests leave their screenshots there."""

import asyncio
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from bots import LAYOUT, Script, bot_of, model_in, model_of, with_layout
from fixtures import random_model
from megaplato.inference.parsing import ParsedReply
from megaplato.serving import app
from servers import Steps, serving

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; <script>document.title=1</script>'


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, request):
    """Opens a model's page. Afterwards, it must have thrown no error, and asked no other server for anything."""
    with ExitStack() as stack:
        errors, elsewhere = [], []

        def open_page(model, api_key=None, is_phone=False, **decoding):
            """`model` may be the address of a running server."""
            url = model if isinstance(model, str) else stack.enter_context(serving(model, api_key, seed=1, **decoding))
            screen = {"width": 340 if is_phone else 1000, "height": 700}
            context = browser.new_context(viewport=screen, is_mobile=is_phone, has_touch=is_phone)
            page = stack.enter_context(context).new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda sent: sent.url.startswith(url) or elsewhere.append(sent.url))
            if folder := os.environ.get("SCREENSHOTS"):
                stack.callback(page.screenshot, path=Path(folder, f"{request.node.name}.png"))
            page.goto(url)
            if not api_key:
                expect(page.locator("h1")).to_have_text("bot")
            return page

        yield open_page
    assert (errors, elsewhere) == ([], [])


def say(page, text):
    """Returns the reply."""
    count = page.locator("article details").count()
    page.get_by_label("Your message").fill(text)
    page.get_by_role("button", name="Send").press("Enter")
    expect(page.locator("article details")).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator("article p").last.text_content()


def test_a_chat_by_keyboard_with_a_persona_and_every_candidate(visit, corpus):
    model = model_of("latent", corpus.tokenizer)
    page, bot = visit(model), bot_of(model, seed=1)
    keys = page.keyboard
    keys.type("Hi")
    keys.press("Shift+Enter")
    keys.type("you\n")
    expect(page.get_by_text("4 candidates")).to_be_visible()
    first = bot.reply(["Hi\nyou"])
    assert page.locator("article p").all_text_contents() == ["Hi\nyou", first]

    for key in "Shift+Tab", "Enter", "Shift+Tab", "Shift+Tab", "Enter", "Tab":  # to the candidates, then the settings
        keys.press(key)
    keys.type("I ski.\nI swim.")
    expected = bot.candidates(["Hi\nyou", first, "So?"], persona=["I ski.", "I swim."])
    assert say(page, "So?") == expected[0].text
    expect(page.locator("table").first).to_be_visible()
    rows = [row.locator("td").all_text_contents() for row in page.locator("tbody").last.locator("tr").all()]
    found = [(int(row[0]), row[3].partition("Ranked lower: ")[0], "Ranked lower: " in row[3]) for row in rows]
    assert found == [(each.z, each.text, each.score < -900) for each in expected] and expected[-1].score < -900
    scores = [score for each in expected for score in (each.coherence, each.decode_score)]
    assert [float(cell) for row in rows for cell in row[1:3]] == pytest.approx(scores, abs=1e-3)

    page.get_by_role("button", name="Undo").press("Enter")
    expect(page.get_by_label("Your message")).to_have_value("So?")
    expect(page.locator("article")).to_have_count(2)
    page.get_by_role("button", name="New chat").press("Space")
    expect(page.locator("article")).to_have_count(0)


def test_reasoning_stands_apart_and_dropped_turns_are_noted(visit, monkeypatch):
    model = model_in("qwen3", 600)
    Script(monkeypatch, model.tokenizer).write(f"<think>\n{MARKUP}\n</think>\n\nYes.")
    page = visit(model, think=True)
    assert say(page, "so " * 100) == "Yes." and not page.get_by_text("did not read").count()
    assert say(page, "no " * 100) == "Yes."
    page.reload()
    expect(page.get_by_label("Reasoning").last).to_have_text(MARKUP)
    expect(page.get_by_text("did not read its first 2 message")).to_be_visible()


def test_text_stays_text_on_a_phone(visit, corpus, monkeypatch):
    monkeypatch.setattr(type(corpus.tokenizer), "decode", lambda *_: MARKUP + "long" * 30)
    page = visit(model_of("stage 1", corpus.tokenizer), is_phone=True, samples=4)
    page.get_by_text("Persona and settings").click()
    page.get_by_label("Who is speaking").fill(MARKUP)
    assert say(page, MARKUP).startswith(MARKUP)
    page.get_by_text("4 candidates").click()
    assert page.locator("article.user").text_content().startswith(MARKUP * 2)
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Chats").select_option(index=0)
    page.reload()
    page.get_by_text("4 candidates").click()
    assert page.locator("body img, body b, body script").count() == 0 and page.title() == "bot"
    for box in "html", "main", "#settings":
        assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth"), box
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_the_enter_that_picks_a_chinese_word_sends_nothing(visit, corpus):
    page = visit(model_of("stage 1", corpus.tokenizer))
    input_method = page.context.new_cdp_session(page)
    input_method.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    input_method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    input_method.send("Input.insertText", {"text": "你好"})
    # Safari ends the composition first, and marks the key by its code.
    input_method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    assert page.locator("article").count() == 0
    page.keyboard.press("Enter")
    expect(page.get_by_text("20 candidates")).to_be_visible()
    assert page.locator("article.user p").text_content() == "你好"


def test_a_key_and_speakers(visit, chat_model):
    model = with_layout(chat_model("qwen3")[1], labels="names", speaker="Ann", max_response=6)
    page = visit(model, "secret")
    expect(page.get_by_role("alert")).to_have_text("This server needs its API key.")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("钥匙\n")
    expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
    page.keyboard.type("x")
    with page.expect_response("**/v1/models"):  # leaving the field tries the key again
        page.get_by_label("Your message").click()
    page.keyboard.type("Hi\n")
    expect(page.get_by_label("Your message")).to_have_value("Hi")
    page.keyboard.type(" there")
    expect(page.get_by_label("Your message")).to_have_value("Hi there")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Your message")).to_be_focused()
    page.get_by_text("Persona and settings").click()
    page.get_by_label("The bot speaks as").fill("Di")
    page.get_by_label("Your name").fill("Cy")
    assert say(page, "Tea?") == bot_of(model, seed=1).reply([("Cy", "Tea?")], speaker="Di")
    assert page.locator("article h2").all_text_contents() == ["Cy", "Di"]
    assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_reply_appears_as_it_is_written_and_can_be_stopped(visit, corpus, monkeypatch):
    steps = Steps(monkeypatch)
    page = visit(model_of("thread", corpus.tokenizer), samples=1, min_tokens=13)
    steps.allow(5)
    page.keyboard.type("Hi")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("article.assistant p")).not_to_be_empty()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    steps.allow()
    assert page.locator("article").count() == 2 and page.locator("article details").count() == 0
    expect(page.locator("article.assistant")).to_contain_text("Stopped before its end.")


def test_a_refusal_is_in_the_pages_words_and_the_message_is_kept(visit, corpus):
    page = visit(model_of("stage 1", corpus.tokenizer))
    page.get_by_text("Persona and settings").click()
    box = page.get_by_label("Your message")
    for samples, temperature, message, complaint in [
        ("5000", "", "Hi", "the limit is 128. Set samples to 128 or less."),
        ("2", "0", "Hi", "With a temperature of 0 there is only one reply. Raise it, or set samples to 1."),
        ("1.5", "", "Hi", "Samples must be a small whole number"),
        ("", "-1", "Hi", "Temperature must be a number of 0 or more."),
        ("", "", "你好" * 180_000, "This is too long to send."),
    ]:
        page.get_by_label("Samples").fill(samples)
        page.get_by_label("Temperature").fill(temperature)
        box.evaluate("(box, text) => box.value = text", message)
        box.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        assert box.input_value() == message and page.locator("article").count() == 0


def test_the_page_follows_a_restart_with_another_model(visit, corpus, chat_model):
    with serving(with_layout(chat_model("qwen3")[1], labels="names", speaker="Ann", max_response=6)) as url:
        page = visit(url)
        page.get_by_text("Persona and settings").click()
        page.get_by_label("Your name").fill("Cy")
        say(page, "Tea?")
    page.keyboard.type("Hi\n")
    expect(page.get_by_role("alert")).to_have_text(re.compile("^The server cannot be reached. .* try again.$"))
    expect(page.get_by_label("Your message")).to_have_value("Hi")
    with serving(random_model(corpus.tokenizer, LAYOUT), name="other", port=urlsplit(url).port):
        say(page, "Hi")
    assert page.locator("h1, h2").all_text_contents() == ["other", "Cy", "Ann", "you", "other"]
    expect(page.locator("#name")).to_be_hidden()
    expect(page.get_by_label("The bot speaks as")).to_be_hidden()


def test_reload_back_and_new_chat_lose_nothing(visit, corpus):
    model = model_of("stage 1", corpus.tokenizer)
    page = visit(model)
    page.get_by_text("Persona and settings").click()
    page.get_by_label("The bot's persona").fill("I ski.")
    first = ["Hi", say(page, "Hi")]
    page.keyboard.type("half a tho")

    def leave_and_come_back():
        page.goto(f"{page.url}health")
        page.go_back()

    for leave in page.reload, leave_and_come_back:
        leave()
        expect(page.locator("article p")).to_have_text(first)
        expect(page.get_by_label("Your message")).to_have_value("half a tho")
    page.get_by_role("button", name="New chat").click()
    assert say(page, "Bye") == bot_of(model, seed=1).reply(["Bye"], persona="I ski.")
    page.reload()
    page.get_by_label("Chats").select_option("Hi")
    assert say(page, "So?") == bot_of(model, seed=1).reply([*first, "So?"], persona="I ski.")


def test_reloading_before_a_reply_has_begun_puts_the_message_back(visit, corpus, monkeypatch):
    steps = Steps(monkeypatch)
    page = visit(model_of("stage 1", corpus.tokenizer))
    page.keyboard.type("Hi\n")
    expect(page.locator("article")).to_have_count(2)
    page.reload()
    steps.allow()
    expect(page.get_by_label("Your message")).to_have_value("Hi")
    assert page.locator("article").count() == 0


def test_what_was_cut_off_is_marked(visit, corpus):
    page = visit(model_of("thread", corpus.tokenizer), samples=1, min_tokens=13)
    say(page, "Hi")
    page.get_by_text("Persona and settings").click()
    page.get_by_label("The bot's persona").fill("I ski. " * 40)
    say(page, "how are you " * 40)
    marks = [
        [text.partition(":")[0] for text in each.locator("small").all_text_contents()]
        for each in page.locator("article").all()
    ]
    assert marks == [[], ["Cut off"], ["Too long", "The persona is too long"], ["Cut off"]]


def test_a_connection_that_breaks_is_explained_and_the_reply_so_far_stays(visit, corpus, monkeypatch):
    async def breaking(answer, *_):
        yield answer.part_event(ParsedReply("So far"))
        await asyncio.to_thread(may_break.wait, 60)
        raise ConnectionResetError

    may_break = Event()
    monkeypatch.setattr(app, "_stream", breaking)
    page = visit(model_of("thread", corpus.tokenizer), samples=1)
    page.keyboard.type("Hi\n")
    expect(page.locator("article p")).to_have_text(["Hi", "So far"])
    may_break.set()
    expect(page.get_by_role("alert")).to_have_text("The connection to the server was lost.")
    expect(page.locator("article.assistant")).to_have_text("botSo farStopped before its end.")


@pytest.mark.parametrize("is_phone", [False, True])
def test_candidates_open_in_sight(visit, corpus, is_phone):
    page = visit(model_of("stage 1", corpus.tokenizer), is_phone=is_phone)
    for _ in range(2):
        say(page, "Hi\n" * 12)
    page.get_by_text("20 candidates").last.click()
    expect(page.locator("tbody").last.locator("tr").nth(2)).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("20 candidates").last).to_be_in_viewport()


def test_the_view_follows_a_reply_as_it_shrinks_unless_the_reader_scrolls_up(visit, corpus, monkeypatch):
    monkeypatch.setattr(type(corpus.tokenizer), "decode", lambda _, ids: "line\n" * 5 * len(ids))
    steps = Steps(monkeypatch)
    page = visit(model_of("thread", corpus.tokenizer), samples=1, min_tokens=13)
    reply, dialogue = page.locator("article.assistant p"), page.locator("main")

    def gap_after(tokens, total):
        steps.allow(tokens)
        expect(reply).to_have_text("line\n" * 5 * total)
        return dialogue.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight")

    page.keyboard.type("Hi\n")
    assert gap_after(8, 8) < 2
    page.set_viewport_size({"width": 1000, "height": 450})
    page.get_by_text("Persona and settings").click()
    assert gap_after(1, 9) < 2
    dialogue.evaluate("box => new Promise(done => { box.onscrollend = done; box.scrollTop -= 200; })")
    assert gap_after(1, 10) > 200
    steps.allow()


def test_on_a_phone_enter_adds_a_line_and_the_box_grows(visit, corpus):
    page = visit(model_of("stage 1", corpus.tokenizer), is_phone=True)
    box = page.get_by_label("Your message")
    low = box.bounding_box()["height"]
    box.tap()
    page.keyboard.type("a\nb\nc\nd")
    assert box.bounding_box()["height"] > 2 * low and box.evaluate("box => box.scrollHeight <= box.clientHeight")
    page.get_by_role("button", name="Send").tap()
    expect(page.get_by_text("20 candidates")).to_be_visible()
    assert page.locator("article.user p").text_content() == "a\nb\nc\nd" and box.bounding_box()["height"] == low
    box.fill("line\n" * 100)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
