"""Other people's voice clients. They pin their own dependencies, so they live in a venv that CLIENTS_PYTHON names."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest
from callers import asynchronous, butler, scripted, silence, speech

from serve import Gate, serving


@pytest.mark.skipif("CLIENTS_PYTHON" not in os.environ, reason="needs CLIENTS_PYTHON: see docs/server.md")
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
