"""The chat page in headless Chromium, at the size of a phone."""

import json
import os
import shutil
import unittest
from typing import Any

from playwright.sync_api import expect, sync_playwright
from tiny import LETTER, PHOTO, serve_seeing, serve_tiny

PHONE = {"viewport": {"width": 360, "height": 740}, "device_scale_factor": 2, "is_mobile": True, "has_touch": True}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
CODE = f"if a < b:\n    print('{'wide ' * 20}')"
ANSWER = f"""## Deer
A **pudu** is *small*: 2 * 3 * 4, `<b>`, snake_case_name.

1. [One](https://example.com/a)
   - inner
2. [Two](javascript:alert(3))

```python
{CODE}
```
| a | b |
|---|---|
| 1 | 2 |

> {MARKUP}"""


class Page(unittest.TestCase):
    browser: Any

    @classmethod
    def setUpClass(cls) -> None:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert chromium, "Chromium is not on the PATH; run scripts/setup, or set CHROMIUM"
        playwright = cls.enterClassContext(sync_playwright())
        cls.browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        expect.set_options(timeout=120_000)

    def open(self, *flags: object, colours: str = "light", sees: bool = False) -> None:
        url = self.enterContext((serve_seeing if sees else serve_tiny)(*flags)).url
        self.page = self.enterContext(self.browser.new_context(**PHONE, color_scheme=colours)).new_page()
        self.page.set_default_timeout(120_000)
        self.requests: list[Any] = []
        self.page.on("request", lambda request: self.requests.append(request))
        faults: list[object] = []
        self.page.on("pageerror", lambda error: faults.append(error))
        self.addCleanup(self.assertEqual, faults, [])
        self.addCleanup(lambda: self.assertEqual([one.url for one in self.requests if url not in one.url], []))
        self.page.goto(url)
        self.answers = self.page.locator(".assistant")

    def tap(self, name: str) -> None:
        self.page.get_by_role("button", name=name, exact=True).tap()

    def say(self, text: str) -> None:
        self.page.get_by_label("Message").fill(text)
        self.tap("Send")

    def finish(self, answers: int) -> None:
        expect(self.answers).to_have_count(answers)
        expect(self.page.get_by_role("button", name="Retry")).to_be_visible()

    def sent(self) -> list[list[tuple[str, str]]]:
        bodies = [request.post_data_json for request in self.requests if request.method == "POST"]
        return [[(message["role"], message["content"]) for message in body["messages"]] for body in bodies]

    def test_markdown_is_drawn_and_markup_stays_text(self) -> None:
        thinking = ["--reasoning", "on", "--reasoning-budget", 9, "-l", f"{LETTER}+99"]
        self.open("--grammar", f"root ::= {json.dumps(ANSWER)}", *thinking)
        self.say(MARKUP)
        self.finish(1)
        texts = {"h2": "Deer", "strong": "pudu", "em": "small", "p > code": "<b>", "a": "One", "ol ul li": "inner"}
        for selector, text in (texts | {"pre": CODE, "td + td": "2", "blockquote": MARKUP}).items():
            self.assertEqual(self.answers.locator(selector).all_text_contents(), [text], selector)
        expect(self.page.locator(".user")).to_have_text(MARKUP)
        expect(self.page.locator("main img, main script, main b")).to_have_count(0)
        expect(self.page.locator(".status")).to_contain_text("tokens/s")
        widths = "[document.documentElement, messages].map((one) => one.scrollWidth)"
        self.assertEqual(self.page.evaluate(widths), [360, 360])

        expect(self.page.locator(".thought")).to_be_hidden()
        self.page.get_by_text("Thought").tap()
        expect(self.page.locator(".thought")).to_be_visible()
        expect(self.page.locator(".thought")).to_have_text("A" * 9)
        self.page.locator(".copy").tap()
        self.page.get_by_label("Message").press("Control+V")
        expect(self.page.get_by_label("Message")).to_have_value(CODE)

    def test_an_answer_streams_stops_and_is_made_anew(self) -> None:
        self.open("--ignore-eos", "-l", f"{LETTER}+99", "-c", 100_000)
        self.say("Go on")
        for _ in range(2):
            expect(self.answers).to_contain_text("AAA")
            self.tap("Stop")
            expect(self.page.locator(".status")).to_contain_text("stopped")
            self.tap("Retry")
        self.tap("Stop")
        self.finish(1)
        self.assertEqual(self.sent()[:2], [[("user", "Go on")]] * 2)

    def test_chats_and_their_system_prompt_are_kept(self) -> None:
        self.open("--grammar", 'root ::= "Yes."')
        self.tap("Settings")
        self.page.get_by_label("System prompt").fill("Be brief.")
        self.tap("Done")
        self.say("First")
        self.finish(1)
        self.tap("New")
        self.say("Second")
        self.finish(1)
        self.page.reload()
        expect(self.page.locator(".user")).to_have_text("Second")
        self.tap("Chats")
        self.page.once("dialog", lambda question: question.accept())
        self.page.get_by_role("button", name="Delete").first.tap()
        expect(self.page.locator(".title")).to_have_text(["First"])
        self.tap("First")
        self.say("And?")
        self.finish(2)
        turns = [("system", "Be brief."), ("user", "First"), ("assistant", "Yes."), ("user", "And?")]
        self.assertEqual(self.sent()[-1], turns)

    def test_an_image_is_sent_and_kept_with_its_chat(self) -> None:
        self.open("-n", 2, "--ignore-eos", sees=True)
        with self.page.expect_file_chooser() as chooser:
            self.tap("Image")
        chooser.value.set_files([__file__, PHOTO, PHOTO])
        expect(self.page.locator(".thumbnail")).to_have_count(2)
        expect(self.page.get_by_role("alert")).to_contain_text("cannot read test_page.py")
        self.page.get_by_role("button", name="Remove this image").first.tap()
        self.say("What?")
        self.finish(1)
        self.page.reload()
        self.say("And?")
        self.finish(2)
        first, second = (one.post_data_json["messages"][0]["content"] for one in self.requests if one.method == "POST")
        self.assertEqual([part["type"] for part in first], ["image_url", "text"])
        self.assertEqual(first, second)
        expect(self.page.locator(".user img")).to_have_attribute("src", first[0]["image_url"]["url"])

    def test_it_asks_for_the_key_and_gives_a_refused_message_back(self) -> None:
        self.open("--api-key", "sesame", "-c", 64, colours="dark")
        expect(self.page.locator("body")).to_have_css("background-color", "rgb(23, 22, 20)")
        self.page.get_by_label("API key").fill("sesame")
        self.tap("Done")
        expect(self.page.get_by_role("heading", level=1)).to_have_text("llama")
        expect(self.page.get_by_role("button", name="Image")).to_be_hidden()
        self.say("long " * 50)
        expect(self.page.get_by_role("alert")).to_contain_text("context")
        expect(self.page.get_by_label("Message")).to_have_value("long " * 50)
        expect(self.page.locator("article")).to_have_count(0)
