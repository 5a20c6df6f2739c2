"""A Voila model behind the server's socket, and on its page."""

import base64
import json

import aiohttp
import numpy as np
import pytest
import soundfile
from callers import CHROMIUM
from tiny import asynchronous
from voices import follow_a_script, noise, tiny_voila

from serve import Gate, serving
from support.server.protocol import PCM
from voila.codec import FRAME
from voila.serve import DuplexFactory


@pytest.fixture
def factory(tmp_path, monkeypatch):
    factory = DuplexFactory(tiny_voila(tmp_path), None, temperature=0)
    follow_a_script(factory.pipeline, monkeypatch)
    return factory


@asynchronous
async def test_each_frame_in_lets_one_out_and_a_client_cannot_name_a_file(factory):
    async with serving(factory, Gate()) as address, aiohttp.ClientSession() as client:
        assert (await (await client.get(f"{address}/v1/models")).json())["data"][0]["voices"] == ["ada", "bob"]
        socket = await client.ws_connect(f"{address}/v1/realtime")
        assert (await socket.receive_json())["session"]["audio"]["output"]["voice"] == "ada"
        for voice, kind in (str(factory.pipeline.model.library.path("bob")), "error"), ("bob", "session.updated"):
            await socket.send_json({"type": "session.update", "session": {"audio": {"output": {"voice": voice}}}})
            assert (await socket.receive_json())["type"] == kind
        sound = PCM.encode(noise(5))
        for start in range(0, len(sound), 1001):  # which splits samples
            await socket.send_json(
                {"type": "input_audio_buffer.append", "audio": base64.b64encode(sound[start : start + 1001]).decode()}
            )
        await socket.send_json({"type": "response.create"})
        events = [await socket.receive_json() for _ in range(9)]
    assert events[-1]["error"]["code"] == "invalid_event"
    assert events[-2]["response"]["output"][0]["content"][0]["transcript"] == "Hello"
    played = [PCM.decode(base64.b64decode(e["delta"])) for e in events if e["type"] == "response.output_audio.delta"]
    call = factory.call("bob")
    expected = np.concatenate(
        [call.sound(output) for frame in PCM.decode(sound).reshape(-1, FRAME) for output in call.hear(frame)]
    )
    assert len(expected) == 3 * FRAME
    np.testing.assert_allclose(np.concatenate(played), expected.clip(-1, 1), atol=1e-3)


@asynchronous
async def test_a_call_too_many_is_refused_until_another_ends_or_falls_idle(factory, monkeypatch):
    await factory.warm_up()
    factory.max_calls = 1
    monkeypatch.setattr("voila.serve.IDLE_S", 1000)
    sound = json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(PCM.encode(noise(1))).decode()})
    events = []
    first, second, third = (factory.new_session(events.append) for _ in range(3))

    async def refusals(session):
        events.clear()
        await session.receive(sound.encode())
        return [event["error"]["code"] for event in map(json.loads, events) if event["type"] == "error"]

    assert [await refusals(session) for session in (first, second, first)] == [[], ["too_many_calls"], []]
    first.close()
    assert [await refusals(session) for session in (second, third)] == [[], ["too_many_calls"]]
    monkeypatch.setattr("voila.serve.IDLE_S", 0)
    assert await refusals(third) == []


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@asynchronous
async def test_the_page_streams_its_microphone_and_offers_the_voices(factory, tmp_path):
    from playwright.async_api import async_playwright, expect

    soundfile.write(wav := tmp_path / "noise.wav", noise(50), PCM.rate)
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={wav}",
    ]
    errors, asked, call = [], [], factory.call
    factory.call = lambda *args: asked.append(args) or call(*args)
    async with serving(factory, Gate()) as address, async_playwright() as driver:
        page = await (await driver.chromium.launch(executable_path=CHROMIUM, args=flags)).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(address)
        await expect(page.locator("#status")).to_have_text("connected", timeout=30_000)
        await page.fill("#text", "no")
        await page.select_option("#voice", "bob")
        await page.click("#mic")
        await expect(page.locator(".assistant").nth(1)).to_have_text("Hello", timeout=30_000)
        assert asked[-1] == ("bob", "no") and not errors and await page.locator(".error").count() == 0
