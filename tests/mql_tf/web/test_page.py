"""Tests the page of `mql serve` in headless Chromium."""

import threading

import pytest
from playwright.sync_api import expect

from mql_tf.serving.ask import Answerer
from tests.color_task import COLOR_QUESTION, MARKUP_QUESTION, SIDE_QUESTION, write_color_video
from tests.samples import MARKUP

DROP_SCRIPT = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
expect.set_options(timeout=30_000)


@pytest.fixture
def open_page(browser, start_server):
    """Yields a function that opens the page; then asserts no other origin and no script error."""
    page, urls, errors = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message))
    yield lambda **settings: page.goto(start_server(**settings).url) and page
    assert all(url.startswith((page.url, "data:")) for url in urls)
    assert not errors and page.title() == "Ask a video"
    page.close()


def ask_question(page, question):
    page.fill("#question", question)
    page.keyboard.press("Enter")
    expect(page.locator("article h2").first).to_have_text(question)
    return page.locator("article").first


def test_keyboard_seeking_and_markup(open_page, tmp_path, monkeypatch):
    page, video = open_page(), write_color_video(tmp_path / "a.webm", ["green"], 8)
    expect(page.locator("#model")).to_have_text("LateAttention, version 1")
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files(
        {"name": MARKUP, "mimeType": "video/webm", "buffer": video.read_bytes()}
    )
    expect(page.locator("#file-name")).to_have_text(MARKUP)

    release_event, ask_batch = threading.Event(), Answerer.ask_batch
    monkeypatch.setattr(Answerer, "ask_batch", lambda *x: release_event.wait(60) and ask_batch(*x))
    page.keyboard.type(f"{COLOR_QUESTION}\n")
    expect(page.locator("#status")).to_have_text("Answering…")
    assert page.is_visible("#progress")
    release_event.set()
    expect(page.locator("article td").first).to_have_text("green")
    assert page.is_hidden("#progress")
    frames = page.locator(".frames button")
    assert frames.all_inner_texts() == ["0:01.0", "0:03.0", "0:05.0", "0:07.0"]
    assert frames.locator("img").evaluate_all("x => x.map(i => i.naturalWidth)") == [192] * 4
    for _ in range(5):  # The button, the checkbox, the details, and two frames.
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.evaluate("player.currentTime") == 3
    frames.last.click()
    assert page.evaluate("player.currentTime") == 7

    assert ask_question(page, MARKUP_QUESTION).locator("td").first.inner_text() == MARKUP.lower()
    assert "not sure enough" in ask_question(page, SIDE_QUESTION).inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_moments_errors_and_token(open_page, fake_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("MQL_TOKEN", "0123456789abcdef")
    page = open_page(max_upload_mb=0.1)
    error = page.locator("#error")
    expect(error).to_have_text("Enter the server's token.")
    page.keyboard.type("0123456789abcdef\n")
    expect(page.locator("#token-form")).to_be_hidden()
    page.evaluate(DROP_SCRIPT, ["corrupt.mp4", list(b"not a video")])
    expect(error).to_contain_text("The file cannot be decoded")
    page.evaluate(DROP_SCRIPT, ["large.mp4", [0] * 110_000])
    expect(error).to_contain_text("over the limit of 0.1 MiB")

    video = write_color_video(tmp_path / "a.webm", ["red", "red", "red", "blue", "green"], 10)
    page.evaluate(DROP_SCRIPT, ["long.webm", list(video.read_bytes())])
    expect(page.locator("#locate")).to_be_checked()
    moment = ask_question(page, "What color is the blue screen?").locator(".moment").first
    assert moment.locator("td").first.inner_text() == "blue" and not error.inner_text()
    moment.get_by_text("0:30.0 to 0:40.0").click()
    assert page.evaluate("player.currentTime") == 30
    page.fill("#question", "xqz blorp")
    page.keyboard.press("Enter")
    expect(error).to_contain_text("no word vector: xqz, blorp")
