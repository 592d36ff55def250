"""The page, in headless Chromium. With SCREENSHOTS=DIR, the tests leave their screenshots there."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from bots import bot_of, model_of, with_layout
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

        def open_page(model, api_key=None, width=1000, **decoding):
            url = stack.enter_context(serving(model, api_key, seed=1, **decoding))
            page = stack.enter_context(browser.new_context(viewport={"width": width, "height": 700})).new_page()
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
    page.keyboard.press("Enter")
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
    assert [(int(row[0]), row[4]) for row in rows] == [(each.z, each.text) for each in expected]
    scores = [score for each in expected for score in (each.score, each.coherence, each.decode_score)]
    assert [float(cell) for row in rows for cell in row[1:4]] == pytest.approx(scores, abs=1e-3)

    page.get_by_role("button", name="Undo").press("Enter")
    expect(page.get_by_label("Your message")).to_have_value("So?")
    expect(page.locator("article")).to_have_count(2)
    page.get_by_role("button", name="New chat").press("Space")
    expect(page.locator("article")).to_have_count(0)


def test_text_stays_text_on_a_phone(visit, corpus, monkeypatch):
    monkeypatch.setattr(type(corpus.tokenizer), "decode", lambda *_: MARKUP + "long" * 30)
    page = visit(model_of("latent", corpus.tokenizer), width=340)
    page.get_by_text("Persona and settings").click()
    page.get_by_label("Your name").fill(MARKUP)
    assert say(page, MARKUP).startswith(MARKUP)
    page.get_by_text("4 candidates").click()
    assert page.locator("article.user").text_content() == MARKUP * 2
    assert page.locator("main img, main b, main script").count() == 0 and page.title() == "bot"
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
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Your message")).to_be_focused()
    page.get_by_label("The bot speaks as").fill("Di")
    page.get_by_label("Your name").fill("Cy")
    assert say(page, "Tea?") == bot_of(model, seed=1).reply([("Cy", "Tea?")], speaker="Di")
    assert page.locator("article h2").all_text_contents() == ["Cy", "Di"]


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


def test_a_refusal_is_shown_and_the_message_is_kept(visit, corpus):
    page = visit(model_of("stage 1", corpus.tokenizer))
    page.get_by_text("Persona and settings").click()
    page.get_by_label("Samples").fill("5000")
    page.get_by_label("Your message").fill("Hi")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("the limit is 128")
    expect(page.get_by_label("Your message")).to_have_value("Hi")
    assert page.locator("article").count() == 0
