import pytest

from tests.deploy.cluster import Cluster, RedisServer, find_program


@pytest.fixture
def redis_server(tmp_path):
    if not find_program("redis-server", "valkey-server"):
        pytest.skip("there is no redis-server; `make redis` installs one")
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def cluster(home, redis_server, tmp_path):
    roots = tmp_path / "photos"
    with Cluster(home, redis_server.url, worker_lease=2, image_roots=roots) as cluster:
        yield cluster
