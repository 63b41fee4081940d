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


def attach(page, name, content):
    page.set_input_files("#files", {"name": name, "mimeType": "application/octet-stream", "buffer": content})
    expect(page.locator("#attached button").last).to_have_attribute("title", f"Remove {name}")


def answered(page, times=1):
    expect(page.locator(".figures", has_text="prompt tokens")).to_have_count(times)
    expect(page.locator("#send")).to_be_enabled()


def sent_bodies(page):
    bodies = []
    page.on("request", lambda request: bodies.append(request.post_data_json) if request.method == "POST" else None)
    return bodies


def test_a_system_prompt_a_schema_and_a_change_of_detail(page, rigged):
    bodies = sent_bodies(page)
    page.goto(rigged.url)
    page.click("summary")
    page.fill("#system", "Be brief.")
    page.fill("#schema", "{")
    attach(page, "a.png", encoded(noise(0)))
    say(page, "One")
    expect(page.locator("#error")).to_contain_text("not valid JSON")
    page.fill("#schema", '{"const": 7}')
    page.click("#send")
    answered(page)
    expect(page.locator(".assistant .text")).to_have_text("7")
    page.select_option("#detail", "auto")
    say(page, "Two")
    answered(page, 2)
    assert bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert [body["messages"][1]["content"][0]["file"]["detail"] for body in bodies] == ["low", "auto"]


def test_documents_and_files_that_a_browser_cannot_draw(page, rigged):
    page.goto(rigged.url)
    attach(page, "scan.pdf", encoded(noise(0), "PDF"))
    attach(page, "fax.tiff", encoded(noise(1), "TIFF"))
    expect(page.locator("#attached .chip")).to_have_text(["scan.pdf", "fax.tiff"])
    say(page, "SAY[[Read]]")
    answered(page)
    attach(page, "broken.jpg", b"not a picture")
    say(page, "And this?")
    expect(page.locator("#error")).to_contain_text("broken.jpg")
    expect(page.locator("#prompt")).to_have_value("And this?")


def test_a_double_click_sends_once_and_stop_only_stops(page, rigged):
    bodies = sent_bodies(page)
    page.goto(rigged.url)
    page.fill("#prompt", f"SLOW SAY[[{'x' * 450}]]")
    page.dblclick("#send")
    expect(page.locator(".assistant .text")).to_contain_text("x" * 9)
    page.fill("#prompt", "A draft")
    page.click("#stop")
    expect(page.locator("#send")).to_be_enabled()
    assert (len(bodies), page.input_value("#prompt")) == (1, "A draft")


def test_pasting_reloading_a_new_chat_and_a_full_context(page, rigged):
    page.goto(rigged.url)
    both = HAND_OVER.replace("document.dispatch", 'data.setData("text/plain", "SAY[[Kept]]"); document.dispatch')
    page.evaluate(both, ["paste", list(encoded(noise(0)))])
    expect(page.locator("#attached img")).to_have_count(1)
    page.click("#send")
    answered(page)
    page.reload()
    expect(page.locator(".assistant .text")).to_have_text("Kept")
    expect(page.locator("#log img")).to_have_count(1)
    attach(page, "a.png", encoded(noise(0)))
    say(page, "x" * 5000)
    expect(page.locator("#error")).to_contain_text("Remove a file")
    page.click("#clear")
    expect(page.locator(".turn")).to_have_count(0)
    page.click("#attached .remove")
    expect(page.locator("#attached button")).to_have_count(0)
    expect(page.locator("#curl")).to_be_disabled()
    page.reload()
    say(page, "SAY[[Anew]]")
    expect(page.locator(".assistant .text")).to_have_text(["Anew"])


def test_a_wrong_key_a_phone_and_a_server_that_goes_away(page, tiny_text):
    page.set_viewport_size({"width": 320, "height": 600})
    with serving(tiny_text, "--api-key", "secret", rigged=True) as server:
        page.goto(server.url)
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#error")).to_have_text("That key was refused.")
        page.fill("#key", "secret")
        say(page, f"SLOW SAY[[{'x' * 450}]]")
        expect(page.locator(".assistant .text")).to_contain_text("xxx")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        page.fill("#prompt", "A draft")
    expect(page.locator("#error")).to_contain_text("connection to the server was lost")
    expect(page.locator(".assistant .text")).to_contain_text("xxx")
    page.click("#send")
    expect(page.locator("#error")).to_contain_text("cannot be reached")
    expect(page.locator("#prompt")).to_have_value("A draft")


def test_stop_before_the_first_token_gives_the_message_back_and_keeps_the_focus(page, rigged):
    page.goto(rigged.url)
    attach(page, "a.png", encoded(noise(0)))
    page.fill("#prompt", "BUSY[[2]]")
    page.click("#send")
    expect(page.locator("#prompt")).to_be_focused()
    page.click("#stop")
    expect(page.locator("#prompt")).to_have_value("BUSY[[2]]")
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator("#attached .remove")).to_be_visible()
    expect(page.locator(".turn")).to_have_count(0)


def test_two_tabs_keep_their_own_chats(page, rigged):
    tabs = {"One": page, "Two": page.context.new_page()}
    for tab in tabs.values():
        tab.goto(rigged.url)
        expect(tab.locator("#model option")).to_have_count(1)
    for text, tab in tabs.items():
        say(tab, f"SAY[[{text}]]")
        answered(tab)
    for text, tab in (*tabs.items(), *tabs.items()):
        tab.reload()
        expect(tab.locator(".assistant .text")).to_have_text([text])


def test_a_reload_during_an_answer_loses_nothing(page, tiny_qwen, tiny_text):
    with serving(tiny_qwen, tiny_text, "--served-model-name", "a,b", rigged=True) as server:
        page.goto(server.url)
        page.select_option("#model", "b")
        say(page, f"SLOW SAY[[{'x' * 200}]]")
        expect(page.locator(".assistant .text")).to_contain_text("xxx")
        page.fill("#prompt", "A draft")
        page.click("summary")
        page.fill("#schema", "{}")
        page.reload()
        expect(page.locator(".assistant .text")).to_contain_text("xxx")
        expect(page.locator("#prompt")).to_have_value("A draft")
        expect(page.locator("#model")).to_have_value("b")
        expect(page.locator("#curl")).to_be_enabled()
        expect(page.locator("summary")).to_contain_text("using a schema")


def test_wide_pictures_on_a_phone_and_the_boxes_of_an_answer(page, rigged):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(rigged.url)
    for name in "abcd":
        attach(page, f"{name}.png", encoded(noise(0, 3000, 200)))
    page.click("summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#log").bounding_box()["height"] > 200
    for _ in "abcd":
        page.locator("#attached .remove").first.click()
    attach(page, "a.png", encoded(noise(0, 56, 56)))
    say(page, 'SAY[[{"bbox_2d": [0, 28, 28, 56], "label": "cat"}]]')
    expect(page.locator(".drawn .box")).to_have_text("cat")
    box, picture = (page.locator(f".drawn {part}").bounding_box() for part in (".box", "img"))
    assert (box["y"] - picture["y"], box["width"]) == pytest.approx(
        (picture["height"] / 2, picture["width"] / 2), abs=1
    )


def test_end_reaches_the_end_of_a_report_that_names_skipped_files(page, cli, tiny_qwen, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (folder / "raw.nef").write_text("no")
    for seed in range(63):
        noise(seed, 60, 90).save(folder / f"{seed}.png")
    cli("generate", "-m", tiny_qwen, "--max-tokens", 2, "--input", folder, "--report", tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator("body")).to_contain_text("Skipped 1 file")
    page.keyboard.press("End")
    expect(page.locator("article").last).to_be_in_viewport()
