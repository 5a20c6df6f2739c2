"""What another server is sent, and what is made of its answers. The server is a mock on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.formats import endpoint
from support.formats.config import InputError

HELLO = [{"role": "user", "content": "Hello."}]
SECRETS = ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")


def completion(finish="stop"):
    return 200, {}, {"choices": [{"message": {"content": "Hi."}, "finish_reason": finish}]}


@pytest.fixture
def server(monkeypatch):
    """It gives its `answers` in turn, each a status, headers and a body, and then greetings."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            mock.headers.append(self.headers)
            mock.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, headers, body = mock.answers.pop(0) if mock.answers else completion()
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    endpoint.client.cache_clear()
    for name in SECRETS:
        monkeypatch.setenv(name, f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: secret-a\nauthorization: secret-b")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("NANOVOICE_ENDPOINT_KEY", raising=False)
    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.headers, mock.requests, mock.answers = [], [], []
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        mock.ask = lambda: endpoint.ask(f"model@{mock.url}", HELLO)
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def test_another_server_gets_its_own_key_or_none_and_nothing_of_openais(server, monkeypatch):
    server.ask()
    monkeypatch.setenv("NANOVOICE_ENDPOINT_KEY", "its-own")
    for near_miss in (server.url + "0", server.url.removesuffix("/v1"), server.url.replace("http", "https")):
        monkeypatch.setenv("OPENAI_BASE_URL", near_miss)
        server.ask()
    assert [headers["Authorization"] for headers in server.headers] == [None] + 3 * ["Bearer its-own"]
    assert not any("secret" in str(headers) or "urllib" in str(headers) for headers in server.headers)


def test_openais_key_goes_to_its_own_address_and_to_the_base_url(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    server.ask()
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setattr(endpoint, "OPENAI_URL", server.url)
    server.ask()
    assert [headers["Authorization"] for headers in server.headers] == 2 * ["Bearer secret-OPENAI_API_KEY"]


def test_a_redirect_to_another_origin_carries_no_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.answers = [(307, {"Location": server.url.replace("127.0.0.1", "localhost")}, {})]
    assert server.ask() == "Hi." and ["Authorization" in headers for headers in server.headers] == [True, False]


def test_retry_after_is_obeyed(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    server.answers = [(429, {"Retry-After": "7"}, {})]
    assert server.ask() == "Hi." and pauses == [7]


def test_a_model_that_refuses_a_temperature_is_asked_without(server):
    server.answers = [(400, {}, {"error": {"message": "Unsupported value: 'temperature' does not support 0"}})]
    assert server.ask() == "Hi." and [request.get("temperature") for request in server.requests] == [0, None]


@pytest.mark.parametrize(
    "answer, kind, message",
    [
        (completion("length"), InputError, "was cut off"),
        ((400, {}, "too long"), InputError, "answered 400.*too long"),
        ((401, {}, {}), ConnectionError, "its key goes in NANOVOICE_ENDPOINT_KEY"),
        ((200, {}, []), ConnectionError, "no chat completion"),
    ],
)
def test_a_bad_answer_is_explained_and_not_asked_for_again(server, answer, kind, message):
    server.answers = [answer]
    with pytest.raises(kind, match=message):
        server.ask()
    assert len(server.requests) == 1


@pytest.mark.parametrize("url", ["", "127.0.0.1/v1", "http://127.0.0.1:port/v1"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(ConnectionError, match="is not an address"):
        endpoint.ask(f"model@{url}", HELLO)
