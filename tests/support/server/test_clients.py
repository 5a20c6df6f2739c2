"""The client in the docs, and other people's. Those pin their dependencies, so CLIENTS_PYTHON names their venv."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from callers import CALL, TIMER, butler, scripted, silence, speech
from conftest import ROOT
from tiny import asynchronous, tiny_model

from serve import Gate, serving
from support.server.protocol import PCM


@asynchronous
async def test_the_client_in_the_docs_runs_its_own_functions_and_reports_their_failures(tmp_path, monkeypatch):
    [code] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/server.md").read_text())
    (script := tmp_path / "client.py").write_text(code)
    soundfile.write(clip := tmp_path / "request.wav", PCM.decode(speech()), PCM.rate)
    monkeypatch.setitem(tiny_model().config, "tools", [{"type": "function", "function": TIMER}])
    monkeypatch.setenv("NANOVOICE_API_KEY", "secret")
    calls = CALL + '<call>timer{"minutes": 0}<call>oven{}'
    assistant = scripted(lambda prompt: "Timer set." if "<|im_start|>tool" in prompt else calls)
    async with serving(assistant, Gate("secret")) as address:
        command = [sys.executable, script, address, clip]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.startswith("[a timer of 5 minutes starts]\n") and done.stdout.endswith("\nTimer set.\n")
    read = r"timer\(minutes.*~.*\bok\b.*error: minutes must be above 0.*error: there is no function oven"
    assert re.search(read, assistant.engine.prompt_text, re.DOTALL)


@pytest.mark.skipif("CLIENTS_PYTHON" not in os.environ, reason="needs CLIENTS_PYTHON: see docs/development.md")
@pytest.mark.parametrize("client", ["pipecat", "livekit"])
@asynchronous
async def test_a_spoken_turn_with_a_tool_call(client, tmp_path):
    (sound := tmp_path / "speech.pcm").write_bytes(speech() + silence(1000))
    script = Path(__file__).parent / "clients" / f"with_{client}.py"
    assistant = scripted(lambda prompt: butler(prompt) if "~" in prompt else "Hello.", lead_s=0.5)
    async with serving(assistant, Gate("secret")) as address:
        command = [os.environ["CLIENTS_PYTHON"], script, address, sound]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-4000:]
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["calls"] == [{"minutes": 5}] and seen["said"] == "Timer set." and seen["audio_bytes"] > 20_000
