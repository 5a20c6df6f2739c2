"""The page as a user meets it, in headless Chromium, with a WAV file for a microphone."""

import asyncio
import re
import threading
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
import soundfile
from callers import CHROMIUM, TIMER, scripted, silence, speech
from tiny import tiny_model

from examples import home
from serve import Gate, serving
from support.server.protocol import PCM

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

LIGHTS = '<call>lights{"room": "kitchen", "on": true}'
REPLIES = {
    "~": LIGHTS,  # any sound
    "kitchen": LIGHTS,
    "ten minutes": '<call>timer{"minutes": 10}',
    "two hours": '<call>timer{"hours": 2}',
    "Cancel": '<call>timer{"cancel": true}',
    "jazz": '<call>music{"genre": "jazz"}',
    "Quiet": '<call>music{"stop": true}',
    "no minutes": '<call>timer{"minutes": 0}',
    "Paris": '<call>weather{"city": "Paris"}',
    "inherited": "<call>toString{}",
}
# All that the page connects to the speakers goes through an analyser too.
TAP = """const connect = AudioNode.prototype.connect;
AudioNode.prototype.connect = function (target) {
  if (target instanceof AudioDestinationNode && this instanceof AudioBufferSourceNode) {
    connect.call(this, window.tap ??= new AnalyserNode(this.context, {fftSize: 16384}));
  }
  return connect.call(this, target);
};
window.peak = () => {  // over the last 0.7 s, which is longer than the pause between two sentences
  const samples = new Float32Array(16384);
  window.tap?.getFloatTimeDomainData(samples);
  return Math.max(...samples);
};"""


def script(prompt):
    turn = prompt.rpartition("<|im_start|>user")[2]
    if "<|im_start|>tool" in turn:
        return "Done."
    return next((reply for words, reply in REPLIES.items() if words in turn), "Hello.")


class Server:
    """Runs in a thread, and can be stopped and started again at the same address."""

    def __init__(self):
        self.loop, self.stack, self.address = asyncio.new_event_loop(), AsyncExitStack(), "http://127.0.0.1:0"
        self.thinking = threading.Event()  # a test clears this to keep the model from answering
        self.thinking.set()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def start(self, key=None, script=script):
        pipeline = scripted(lambda prompt: self.thinking.wait() and script(prompt))
        self.engine = pipeline.engine
        context = serving(pipeline, Gate(key), port=urlsplit(self.address).port)
        self.address = asyncio.run_coroutine_threadsafe(self.stack.enter_async_context(context), self.loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self.stack.aclose(), self.loop).result()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setitem(tiny_model().config, "tools", home.TOOLS)
    server = Server()
    yield server
    server.thinking.set()
    server.stop()
    server.loop.call_soon_threadsafe(server.loop.stop)


@pytest.fixture(scope="module")
def wav(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "speech.wav"
    soundfile.write(path, PCM.decode(silence(200) + speech("Lights on.") + silence(1000)), PCM.rate)
    return path


@pytest.fixture(scope="module")
def browser(wav):
    expect.set_options(timeout=30_000)
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={wav}%noloop"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(permissions=["microphone"]), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def visit(page, server, **options):
    server.start(**options)
    page.goto(server.address)
    connected(page)


def connected(page):
    expect(page.locator("#status")).to_have_text("connected")


def write(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def answered(page, *replies):
    """Wait until these are the replies in the log, and nothing more is on its way."""
    expect(page.locator(".assistant span")).to_have_text(list(replies))
    expect(page.locator("#working")).to_be_empty()
    expect(page.locator("#notice")).to_be_empty()


def test_speaking_typing_and_uploading_each_get_an_answer_and_the_keyboard_is_enough(page, server, wav):
    visit(page, server)
    expect(page.locator("#hints button")).to_have_text(home.EXAMPLES)
    lights = page.get_by_role("listitem")
    expect(lights).to_have_text([f"{room} off" for room in home.ROOMS])
    microphone = page.get_by_role("button", name="Microphone")
    microphone.press("Space")
    expect(microphone).to_have_attribute("aria-pressed", "true")
    expect(microphone).to_be_focused()
    answered(page, "Done.")
    page.keyboard.press("Space")
    expect(microphone).to_have_attribute("aria-pressed", "false")
    expect(page.get_by_role("log").get_by_role("article", name="You")).to_have_text("Set a timer.")
    expect(lights.first).to_have_text("kitchen on")
    expect(page.locator("#latency")).to_contain_text(" ms")
    write(page, "Weather in Paris?")
    page.set_input_files("#file", wav)
    answered(page, "Done.", "Done.", "Done.")
    expect(page.locator(".call")).to_contain_text(["lights(", "weather(", "lights("])


def test_a_timer_takes_hours_and_can_be_cancelled_and_music_can_be_stopped(page, server):
    visit(page, server)
    steps = [("two hours", "#timer", r"^1:59:\d\d$"), ("Cancel", "#timer", "^–$")]
    steps += [("jazz", "#music", "jazz"), ("Quiet", "#music", "^–$")]
    for count, (text, card, shown) in enumerate(steps, 1):
        write(page, text)
        answered(page, *count * ["Done."])
        expect(page.locator(card)).to_have_text(re.compile(shown))


def test_a_stopped_server_and_a_reload_lose_no_text_no_turn_and_no_timer(page, server):
    visit(page, server)
    write(page, "ten minutes")
    answered(page, "Done.")
    page.fill("#text", "The kitchen, please.")
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.press("#text", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Not sent")
    server.start()
    connected(page)
    page.press("#text", "Enter")
    answered(page, "Done.", "Done.")
    before = server.engine.prompt_text
    assert re.search(r'ten minutes.*timer\{"minutes": 10\}.*\bok\b.*Done\..*The kitchen, please\.', before, re.DOTALL)

    page.fill("#text", "Half a thought")
    page.reload()
    connected(page)
    expect(page.locator(".user")).to_have_text(["ten minutes", "The kitchen, please."])
    expect(page.locator("#timer")).to_have_text(re.compile(r"^9:\d\d"))
    expect(page.locator("#rooms .on")).to_have_text("kitchen on")
    page.press("#text", "Enter")
    answered(page, "Done.", "Done.", "Hello.")
    assert server.engine.prompt_text.startswith(before) and "Half a thought" in server.engine.prompt_text


def test_a_question_that_the_server_never_answered_is_marked_and_given_back(page, server):
    visit(page, server)
    server.thinking.clear()
    write(page, "ten minutes")
    expect(page.locator("#working")).to_have_text("Working…")
    server.stop()
    expect(page.locator(".user")).to_contain_text("the connection was lost")
    expect(page.locator("#text")).to_have_value("ten minutes")


def test_on_a_phone_every_control_and_every_card_is_in_sight(page, server):
    page.set_viewport_size({"width": 390, "height": 664})
    visit(page, server)
    page.fill("#text", "Weather in Paris?")
    page.get_by_role("button", name="Send").click()
    answered(page, "Done.")
    expect(page.locator("#weather")).to_contain_text("Paris")
    for part in [*page.locator("[data-tool], #form button, #new, #text").all(), page.locator(".assistant")]:
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.locator("#text").bounding_box()["width"] > 240
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_markup_stays_text_and_a_new_conversation_starts_afresh(page, server):
    visit(
        page,
        server,
        script=lambda prompt: "<b>Bold</b>" if "kitchen" not in prompt and "<b>" in prompt else script(prompt),
    )
    write(page, "<b>markup</b>")
    write(page, "kitchen")
    answered(page, "<b>Bold</b>", "Done.")
    expect(page.locator(".user").first).to_have_text("<b>markup</b>")
    page.get_by_role("button", name="New conversation").click()
    expect(page.locator("#log")).to_be_empty()
    connected(page)
    write(page, "Hi")
    answered(page, "Hello.")
    assert "kitchen" not in server.engine.prompt_text


def test_requests_in_quick_succession_show_that_work_is_under_way_and_all_get_done(page, server):
    visit(page, server)
    server.thinking.clear()
    page.get_by_role("button", name="Set a timer for ten minutes.").dblclick()
    write(page, "kitchen")
    expect(page.locator("#working")).to_have_text("Working…")
    expect(page.locator(".user small")).to_have_text(["", "waiting", "waiting"])
    server.thinking.set()
    answered(page, "Done.", "Done.", "Done.")
    expect(page.locator("article")).to_contain_class(["user", "call", "assistant"] * 3)
    expect(page.locator(".call")).to_contain_text(["timer(", "timer(", "lights("])


def test_a_command_that_speech_overtakes_is_shown_as_cancelled(page, server):
    visit(page, server)
    server.thinking.clear()
    write(page, "ten minutes")
    page.click("#mic")
    expect(page.locator(".user").first).to_contain_text("cancelled")
    server.thinking.set()
    answered(page, "Done.")
    expect(page.locator(".call")).to_contain_text(["lights("])
    assert "ten minutes" in server.engine.prompt_text  # it may be the first half of what followed


def test_a_failed_call_is_shown_and_is_what_the_model_reads(page, server):
    visit(page, server)
    write(page, "no minutes")
    answered(page, "Done.")
    expect(page.locator(".call.failed")).to_contain_text("error: the time must be a number above 0")
    expect(page.locator(".assistant")).to_contain_text("the call failed")
    assert "error: the time must be a number above 0" in server.engine.prompt_text
    write(page, "inherited")
    answered(page, "Done.", "Done.")
    assert "error: this page cannot run toString" in server.engine.prompt_text


def test_another_models_tools_get_no_cards_and_no_made_up_result_and_its_text_is_never_script(page, server):
    visit(page, server)
    server.stop()
    hint = "<img src=x onerror=alert(1)>"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny_model().config, "tools", [{"type": "function", "function": TIMER}])
        patch.setitem(tiny_model().config, "examples", [hint])
        server.start(script=lambda prompt: REPLIES["ten minutes"])
        expect(page.locator("#hints button")).to_have_text([hint])
        connected(page)
        expect(page.locator("[data-tool]")).to_have_count(0)
        page.click("#hints button")
        expect(page.locator(".user")).to_contain_text("the model kept calling")
    expect(page.locator(".call.failed")).to_contain_text(["error: this page cannot run timer"] * 2)
    assert "error: this page cannot run timer, so nothing was done" in server.engine.prompt_text


def test_a_blocked_microphone_and_a_file_that_is_no_sound_say_what_to_do(page, server):
    page.context.clear_permissions()
    page.context.grant_permissions([])  # which denies all the others
    visit(page, server)
    page.click("#mic")
    expect(page.get_by_role("alert")).to_contain_text("The microphone is blocked. Allow it")
    expect(page.locator("#mic")).to_have_attribute("aria-pressed", "false")
    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words"})
    expect(page.get_by_role("alert")).to_contain_text(re.compile("notes.txt is not a sound file.*Choose a WAV"))


def test_a_missing_wrong_or_malformed_key_is_asked_for(page, server):
    server.start(key="a+secret")
    for fragment, cause in ("", "needs an API key"), ("#key=no", "is wrong"), ("#key=abc%", "is wrong"):
        page.goto("about:blank")
        page.goto(f"{server.address}/{fragment}")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("a+secret\n")
    connected(page)
    expect(page.locator("#text")).to_be_focused()
    page.reload()
    connected(page)
    page.goto(f"{server.address}/#key=密")
    expect(page.locator("#status")).to_have_text("needs a key")
    page.goto(f"{server.address}/#key=a+secret")
    connected(page)


@pytest.mark.parametrize("how", ["typing", "speaking"])
def test_a_reply_reaches_the_speakers_and_stops_when_it_is_interrupted(page, server, monkeypatch, how):
    monkeypatch.setitem(tiny_model().config, "tools", [])
    page.add_init_script(TAP)
    # The server sends all of the story at once, so only the page can stop it, and it outlasts the wait for silence.
    story = "".join(f"The fox ran on and on through the {room}. " for room in home.ROOMS) + "The end."
    visit(page, server, script=lambda prompt: story if prompt.count("<|im_start|>user") == 1 else "")
    write(page, "A story.")
    page.wait_for_function("() => peak() > 0.05")
    answered(page, story)
    if how == "typing":
        write(page, "Hush.")
    else:
        page.click("#mic")
    expect(page.locator(".assistant")).to_contain_text("interrupted")
    page.wait_for_function("() => peak() === 0", timeout=5000)
    expect(page.locator(".user").last).to_contain_text("the model gave no answer")
    heard = server.engine.prompt_text
    assert "The end." not in heard
    page.reload()
    connected(page)
    write(page, "Go on.")
    expect(page.locator(".unanswered")).to_have_count(2)
    assert "Go on." in server.engine.prompt_text and server.engine.prompt_text.count("fox") == heard.count("fox")
