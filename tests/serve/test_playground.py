"""The page at /, in headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.helpers import encoded, noise, run_process
from tests.support.server import serving

pytestmark = pytest.mark.full

HAND_OVER = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], kind + ".png", {type: "image/png"}));
    document.dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: data})
                                           : new ClipboardEvent(kind, {clipboardData: data}));
}"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=60_000)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        browser.close()


def say(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def test_images_streaming_and_curl(page, rigged):
    urls, problems = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", problems.append)
    page.goto(rigged.url)
    for seed, kind in enumerate(("drop", "paste")):
        page.evaluate(HAND_OVER, [kind, list(encoded(noise(seed)))])
    expect(page.locator("#attached img")).to_have_count(2)
    answer = "<b>Tom's</b> $HOME 猫"
    say(page, f"SAY[[{answer}]]")
    expect(page.locator(".figures")).to_contain_text("prompt tokens")
    expect(page.locator(".assistant .text")).to_have_text(answer)
    assert all(words in page.inner_text(".figures") for words in ("First token", "tokens/s"))
    assert page.locator("#log b").count() == 0
    page.click("#curl")
    expect(page.locator("#curl")).to_have_text("Copied")
    replayed = json.loads(run_process("bash", stdin=page.evaluate("navigator.clipboard.readText()").encode()).stdout)
    assert replayed["choices"][0]["message"]["content"] == answer
    assert f"{replayed['usage']['prompt_tokens']} prompt tokens" in page.inner_text(".figures")
    assert all(url.startswith((rigged.url, "data:")) for url in urls)
    assert problems == []


def test_stop_ends_the_request(page, rigged):
    aborted = rigged.metric("request_success_total", finished_reason="abort")
    page.goto(rigged.url)
    say(page, f"SLOW SAY[[{'x' * 450}]]")
    expect(page.locator(".assistant .text")).to_contain_text("xxx")
    page.click("#stop")
    expect(page.locator(".figures")).to_contain_text("stopped")
    rigged.wait_until_idle()
    assert rigged.metric("request_success_total", finished_reason="abort") == aborted + 1


def test_an_error_keeps_what_was_typed_and_a_key_is_asked_for(page, tiny_text):
    with serving(tiny_text, "--api-key", "secret") as server:
        page.goto(server.url)
        say(page, "Hello")
        expect(page.locator("#prompt")).to_have_value("Hello")
        expect(page.locator("#error")).to_contain_text("API key")
        page.fill("#key", "secret")
        page.click("#send")
        expect(page.locator(".figures")).to_contain_text("prompt tokens")
