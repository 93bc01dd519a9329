import pytest
from support.model_server import KEY

from kettle.agent.model import ModelConfig
from kettle.agent.providers.endpoint import Service, find_endpoint
from kettle.common.errors import UsageError

SERVICE = Service("http://127.0.0.1:1/default", "OPENAI_BASE_URL", "OPENAI_API_KEY")


def find(**config):
    return find_endpoint(SERVICE, ModelConfig(spec="chat/any", **config))


def test_the_option_comes_before_the_variable_and_the_default(monkeypatch):
    assert find().url == SERVICE.default_url
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/variable")
    assert find().url.endswith("/variable")
    assert find(base_url="http://127.0.0.1:1/option").url.endswith("/option")


def test_the_providers_own_server_needs_a_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")

    with pytest.raises(UsageError, match="Set OPENAI_API_KEY"):
        find()


def test_a_key_is_trimmed_and_never_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    endpoint = find()
    assert endpoint.key == KEY and KEY not in repr(endpoint)

    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(UsageError, match="OPENAI_API_KEY") as raised:
        find()
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:8000",
        "ftp://127.0.0.1",
        "http://",
        "http://[::1",
        "http://127.0.0.1:port",
        "http://127.0.0.1/a\nb",
        "http://me:secret@127.0.0.1",
        "http://127.0.0.1/v1?key=secret",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(UsageError, match="base_url") as raised:
        find(base_url=url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("key", "is_hidden"), [(KEY, True), ("x", False), ("placeholder", False)])
def test_a_placeholder_is_not_taken_for_a_secret(monkeypatch, key, is_hidden):
    monkeypatch.setenv("OPENAI_API_KEY", key)

    assert (key not in find().redact(f"int {key} = 0;")) == is_hidden
