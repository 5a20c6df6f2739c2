"""Which app a model gets."""

import aiohttp
import pytest
from callers import scripted
from tiny import asynchronous, tiny_model

from examples import home
from serve import Gate, serving


@pytest.mark.parametrize(
    ("config", "examples", "has_cards"),
    [
        ({"tools": home.TOOLS}, home.EXAMPLES, True),
        ({"tools": [tool["function"] for tool in home.TOOLS[::-1]]}, home.EXAMPLES, True),
        ({"tools": home.TOOLS, "examples": ["</script>Mine."]}, ["</script>Mine."], True),
        ({"tools": home.TOOLS[:2]}, [], False),
        ({"tools": [*home.TOOLS, home.tool("../Mine")]}, [], False),
        ({}, [], False),
    ],
)
@asynchronous
async def test_the_names_of_its_tools_pick_it_and_nothing_of_the_model_is_in_the_page(
    monkeypatch, config, examples, has_cards
):
    for key, value in config.items():
        monkeypatch.setitem(tiny_model().config, key, value)
    async with serving(scripted(), Gate()) as address, aiohttp.ClientSession(address) as client:
        [model] = (await (await client.get("/v1/models")).json())["data"]
        response = await client.get("/")
        page = await response.text()
    assert (model["tools"], model["examples"]) == (config.get("tools", []), examples)
    assert ("kitchen" in page) == has_cards and "Mine" not in page
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
