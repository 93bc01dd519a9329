"""A key, and whatever else the environment holds for a vendor, goes only where it was meant to."""

import asyncio
from contextlib import aclosing

import pytest
from support.episodes import PROBLEM
from support.model_server import KEY, ModelServer, Status
from support.model_wire import Chat, Say

import kettle
from kettle.agent.model import ModelConfig
from kettle.agent.providers.endpoint import Service, find_endpoint
from kettle.agent.providers.table import check_model, open_model
from kettle.common.errors import UsageError
from kettle.executor.opening import lending

OWN_KEY = "own-key-0123456789"
AMBIENT = (
    "OPENAI_ADMIN_KEY",
    "OPENAI_ORG_ID",
    "OPENAI_PROJECT_ID",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_PROFILE",
    "ANTHROPIC_WORKSPACE_ID",
)


@pytest.fixture(autouse=True)
def ambient(dummy_keys, monkeypatch):
    monkeypatch.setenv("OWN_KEY", OWN_KEY)
    for name in AMBIENT:
        monkeypatch.setenv(name, "ambient")


def probe(server, **options):
    async def run():
        async with aclosing(open_model(server.config(**options))) as model:
            return await check_model(model)

    assert asyncio.run(run()) is None
    return str(server.headers)


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://vendor.invalid/other", True),
        ("HTTPS://Vendor.invalid:443/v1/", True),
        ("http://127.0.0.1:1/other", True),
        ("http://vendor.invalid/v1", False),
        ("https://vendor.invalid:444/v1", False),
        ("https://vendor.invalid.other.invalid/v1", False),
        ("https://other.invalid/vendor.invalid/v1", False),
        ("http://127.0.0.1:10/v1", False),
    ],
)
def test_servers_are_told_apart_by_origin(monkeypatch, url, is_sent):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    service = Service("https://vendor.invalid/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY")

    assert (find_endpoint(service, ModelConfig(spec="chat/a", base_url=url)).key == KEY) == is_sent


@pytest.mark.parametrize("variable", [None, "OWN_KEY"])
def test_another_server_gets_only_the_key_that_is_named(wire, monkeypatch, variable):
    for vendor in ("OPENAI", "ANTHROPIC"):
        headers = (
            "authorization: Bearer ambient\nX-Api-Key: ambient\napi-key: ambient\nX-A: ambient"
        )
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", headers)
    with ModelServer(wire, [Say(text="OK")]) as server:
        headers = probe(server, key_variable=variable, deployment="prod-1")

    assert KEY not in headers and "ambient" not in headers
    assert server.keys == {OWN_KEY if variable else "none"}


def test_the_server_in_the_vendors_variable_gets_its_key_and_headers(wire, monkeypatch):
    with ModelServer(wire, [Say(text="OK")] * 2) as server:
        for vendor in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{vendor}_BASE_URL", server.url)
            monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "X-Team: ours")
        assert "ours" in probe(server) and "ours" in probe(server, base_url=None)

    assert server.keys == {KEY}


def test_a_redirect_is_not_followed(wire):
    with ModelServer(wire, []) as other:
        redirect = Status(307, "", {"Location": f"{other.url}/x"})
        with ModelServer(wire, [redirect]) as server, pytest.raises(UsageError, match="redirect"):
            probe(server, key_variable="OWN_KEY", deployment="prod-1")

    assert other.headers is None


def test_from_python_a_refusal_says_how_to_give_a_key(executor, tmp_path):
    with (
        lending(executor),
        ModelServer(Chat, [Status(401)]) as server,
        pytest.raises(UsageError, match="key_variable"),
    ):
        kettle.optimize(
            PROBLEM.source, model=server.spec, base_url=server.url, out=tmp_path, tools="single"
        )

    assert server.keys == {"none"}
