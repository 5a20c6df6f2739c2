"""The page, in headless Chromium, with a WAV file for a microphone."""

import pytest
import soundfile
from callers import CHROMIUM, asynchronous, scripted, silence, speech, tiny_model

from examples import home
from serve import Gate, serving
from support.server.protocol import PCM

playwright = pytest.importorskip("playwright.async_api")


def script(prompt):
    turn = prompt.rpartition("<|im_start|>user")[2]
    if "<|im_start|>tool" in turn:
        return "Done."
    if "~" in turn:
        return '<call>lights{"room": "kitchen", "on": true}<call>timer{"minutes": 5}'
    return "<b>Bold</b> words stay words. And this sentence is long enough to be cut off before it ends."


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@asynchronous
async def test_speaking_typing_and_uploading_each_get_an_answer_and_the_tools_work(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny_model().config, "tools", home.TOOLS)
    soundfile.write(wav := tmp_path / "speech.wav", PCM.decode(silence(500) + speech() + silence(2000)), PCM.rate)
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    assistant, errors, expect = scripted(script, lead_s=0.5), [], playwright.expect
    expect.set_options(timeout=30_000)
    async with serving(assistant, Gate("secret")) as address, playwright.async_playwright() as driver:
        microphone = f"--use-file-for-fake-audio-capture={wav}%noloop"
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=[*flags, microphone])
        page = await browser.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(f"{address}/#key=secret")
        await expect(page.locator("#status")).to_have_text("connected")
        await expect(page.locator("#hints button")).to_have_text(home.EXAMPLES)

        await page.click("#mic")
        await expect(page.locator(".assistant")).to_contain_text("Done.")
        await expect(page.locator(".user")).to_have_text("Set a timer.")
        await expect(page.locator("#rooms .on")).to_have_text("kitchen")
        await expect(page.locator("#timer")).to_contain_text("4:")
        await expect(page.locator("#latency")).to_contain_text(" ms")
        await page.click("#mic")

        await page.fill("#text", "<i>Hello</i>")
        await page.press("#text", "Enter")
        await expect(page.locator(".assistant").last).to_contain_text("<b>Bold</b>")
        await expect(page.locator(".user").last).to_have_text("<i>Hello</i>")

        await page.set_input_files("#file", wav)
        await expect(page.locator(".assistant").last).to_contain_text("Done.")
        await expect(page.locator(".assistant").nth(1)).to_contain_text("interrupted")
        assert "before it ends" not in assistant.engine.prompt_text
        assert await page.locator(".call").count() == 4 and await page.locator(".error").count() == 0 and not errors
