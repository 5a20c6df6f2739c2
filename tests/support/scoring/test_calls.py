"""A scripted caller phones the real server, and only the state that the tools are left in decides."""

import json
from pathlib import Path

import pytest
from callers import scripted
from tiny import asynchronous

from examples import home
from examples.grammar import say
from serve import Gate, serving
from support.formats.conversation import parse
from support.scoring import calls, questions
from support.scoring.backends import Run
from support.scoring.questions import make_item, text_of

RUN = Run("calls", "", 64, False, "", "en", "", "", "espeak:en-us+f3")
LATEST = {"timer": [], "lights": ["room"]}


def timer(minutes):
    return {"name": "timer", "arguments": {"minutes": minutes}}


def task(*minutes):
    messages = []
    for count in minutes:
        made = {"role": "assistant", "tool_calls": [timer(count)]}
        messages += [say("user", f"Make it {count}."), made, say("tool", f"{count} left")]
    row = {"messages": messages, "tools": home.TOOLS[:1], "latest_call_wins": LATEST}
    return make_item("calls", parse(row, None, "tasks.jsonl, line 1"), {})


def state(made):
    return calls.state_after(made, LATEST)


def setting(*minutes):
    """Sets the next of these timers on each turn."""

    def script(prompt):
        if "<|im_start|>tool" in prompt.rpartition("<|im_start|>user")[2]:
            return "Set."
        return f'<call>timer{{"minutes": {minutes[prompt.count("<|im_start|>user") - 1]}}}'

    return scripted(script)


async def phone(assistant, task):
    async with serving(assistant, Gate()) as address:
        await calls.call_server(f"{address}/v1", RUN, task)
    return task.record()


def test_a_setting_can_be_put_right_and_a_phone_call_cannot():
    dial = {"name": "dial", "arguments": {"number": "112"}}
    kitchen, office = ({"name": "lights", "arguments": {"room": room, "on": True}} for room in ("kitchen", "office"))
    assert state([timer(1), kitchen, timer(2)]) == state([kitchen, timer(2)])
    for made, due in [([timer(2), timer(1)], [timer(2)]), ([dial, dial], [dial]), ([office, kitchen], [kitchen])]:
        assert state(made) != state(due)


def test_the_shipped_home_tasks_are_those_that_the_example_makes():
    """After a change to examples/home.py, write `home.tasks()` to the file again, a row to a line."""
    assert [*map(json.loads, questions.SHIPPED["home:tasks"].read_text().splitlines())] == home.tasks()


def test_the_home_tasks_are_unseen_and_none_is_passed_by_doing_nothing():
    tasks = [item.questions[0] for item in questions.TestSet("calls", Path("home:tasks"), None, None).items(False)]
    scripts = [tuple(text_of(m) for m in task.messages if m["role"] == "user") for task in tasks]
    assert len(set(scripts)) == 30 and all(
        len({*script}) == 3 and all(map(home.held_out, script)) for script in scripts
    )
    made = [[call["function"] for m in task.messages for call in m.get("tool_calls", [])] for task in tasks]
    assert all(made) and {call["name"] for row in made for call in row} == set(home.REQUESTS)
    assert sum(state(row[:-1]).keys() == state(row).keys() for row in made) >= 10


@asynchronous
async def test_another_route_to_the_same_state_passes():
    outcome = await phone(assistant := setting(9, 2), task(1, 2))
    assert not outcome["error"] and outcome["marks"]["pass@1"] == [True, 1] and outcome["marks"]["latency_s"][1] == 2
    assert outcome["got"]["heard"] == ["Set.", "Set."] and "2 left" in assistant.engine.prompt_text


@asynchronous
async def test_a_wrong_value_fails():
    outcome = await phone(setting(9), task(1))
    assert outcome["marks"]["pass@1"] == [False, 1] and outcome["got"]["state"] == {"timer": ['{"minutes": 9}']}


@asynchronous
async def test_a_call_that_breaks_off_is_an_error_of_its_own_row():
    outcome = await phone(scripted(context_tokens=8), task(1))
    assert "tasks.jsonl, line 1: the call broke off" in outcome["error"] and outcome["marks"]["pass@1"] == [False, 1]


@asynchronous
async def test_a_response_that_runs_out_of_tokens_is_recorded_as_cut():
    assert (await phone(scripted(lambda prompt: "ha" * 40), task(1)))["cut"]


@asynchronous
async def test_a_realtime_server_gets_its_own_key_and_not_openais(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("NANOVOICE_ENDPOINT_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    async with serving(setting(1), Gate(key="made-up")) as address:
        with pytest.raises(ConnectionError, match="401"):
            await calls.call_server(f"{address}/v1", RUN, task(1))
        monkeypatch.setenv("NANOVOICE_ENDPOINT_KEY", "made-up")
        await calls.call_server(f"{address}/v1", RUN, item := task(1))
    assert item.marks["pass@1"] == [True, 1] and not item.cut


@asynchronous
async def test_an_address_without_realtime_stops_the_run():
    async with serving(scripted(), Gate()) as address:
        with pytest.raises(ConnectionError, match="opened no Realtime session"):
            await calls.call_server(f"{address}/v2", RUN, task(1))
