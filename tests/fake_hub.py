"""A Hugging Face Hub of one repository, behind the library's own client. It opens no socket."""

import hashlib
import re

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory


class Hub:
    def __init__(self):
        self.commits, self.requests, self.refusal = {}, [], None

    def publish(self, folder):
        self.main = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[self.main] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return self.main

    def answer(self, request):
        self.requests.append(request)
        if self.refusal:
            return httpx2.Response(401, headers={"X-Error-Code": self.refusal})
        revision, name = re.search(r"/(?:tree|resolve)/(\w+)/?(.*)", request.url.path).groups()
        commit = self.main if revision == "main" else revision
        files = self.commits[commit]
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if not name:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return httpx2.Response(200, json=listing)
        return httpx2.Response(200, headers={"X-Repo-Commit": commit, "ETag": tags[name]}, content=files[name])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub.answer), timeout=None))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)
