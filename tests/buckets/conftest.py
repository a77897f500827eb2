import os

import pytest

from tests.buckets.s3 import Proxy, SeaweedFS, environment
from tests.deploy.cluster import find_program


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not find_program("weed"):
        pytest.skip("there is no SeaweedFS; `make seaweedfs` installs it")
    with SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
        server.proxy = Proxy(server.port)
        with server.proxy.running() as server.endpoint:
            yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, which this process and its children reach through `s3.proxy`."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tokencx_core.storage.requests._FIRST_PAUSE_SECONDS", 0.001)
    s3_server.proxy.reset()
    return s3_server
