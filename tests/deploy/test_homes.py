"""Processes on one Redis must share one home."""

import shutil
import time

import pytest
from pydantic import SecretStr

from tests.api.support import assert_problem, encode, make_bank, picture, wait_until
from tests.deploy.cluster import ask
from tokencx_core.broker import layout
from tokencx_core.broker.presence import Presence
from tokencx_core.settings import Settings


@pytest.fixture
def process(redis_server):
    """Starts one that has renewed its entry once, and renews it again when it is told to."""

    def start(home, role="api", lease=60):
        settings = Settings(home=home, redis_url=SecretStr(redis_server.url), worker_lease=lease)
        presence = Presence(settings, role)
        presence.renew()
        return presence

    return start


def test_one_folder_is_shared_by_any_path_and_its_copy_is_not(process, tmp_path):
    first = process(tmp_path / "a")
    time.sleep(0.02)  # a file's times are only so fine
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    copy, other = process(tmp_path / "copy"), process(tmp_path / "b")
    (tmp_path / "a").rename(tmp_path / "mounted")
    assert process(tmp_path / "mounted").problem is first.problem is None
    assert str(tmp_path / "a") in copy.problem
    assert "TOKENCX_HOME" in other.problem


def held_back(*processes):
    for each in processes * 4:
        each.renew()
    return [bool(each.problem) for each in processes]


def test_a_home_with_an_api_and_a_worker_counts_before_an_older_one(process, tmp_path):
    stray = process(tmp_path / "b")
    api, worker = process(tmp_path / "a"), process(tmp_path / "a", "worker")
    assert held_back(stray, api, worker) == [True, False, False]


@pytest.mark.parametrize("is_stray_oldest", [False, True])
def test_stray_workers_do_not_take_over_while_the_right_one_restarts(
    process, tmp_path, is_stray_oldest
):
    strays = [process(tmp_path / "b", "worker")] if is_stray_oldest else []
    with process(tmp_path / "a", "worker"):
        api = process(tmp_path / "a")
        strays += [process(tmp_path / "b", "worker") for _ in range(3)]
    assert held_back(api, *strays) == [False] + [True] * len(strays)
    restarted = process(tmp_path / "a", "worker")
    assert held_back(restarted, api, *strays) == [False, False] + [True] * len(strays)


@pytest.mark.slow
def test_a_dead_process_counts_no_more_but_an_emptied_redis_proves_nothing(
    process, tmp_path, redis_server
):
    first, stray = process(tmp_path / "a", lease=1), process(tmp_path / "b")
    redis_server.client.flushall()
    stray.renew()
    assert stray.problem
    first.renew()
    wait_until(lambda: stray.renew() or not stray.problem)
    assert redis_server.client.hlen(layout.PROCESSES) == 1


@pytest.mark.slow
def test_processes_with_another_home_are_not_ready_and_say_why(cluster, home, tiny, tmp_path):
    make_bank(home, tiny, "first")
    worker = cluster.ready(cluster.start("worker", faults=True))
    other = shutil.copytree(home, tmp_path / "other")
    alive = tmp_path / "alive"
    strays = [
        cluster.start(role, faults=True, home=other, heartbeat_file=alive)
        for role in ("worker", "build-worker")
    ]
    api, stray = cluster.api(faults=True), cluster.api(faults=True, home=other)
    assert_problem(stray.http.get("/readyz"), 503, "not_ready", "TOKENCX_HOME")
    assert str(other) in stray.log.read_text()  # a caller with no key is not shown paths
    activation = stray.http.put("/banks/tiny/active", json={"bank": "first"})
    assert_problem(activation, 503, "not_ready", "TOKENCX_HOME")
    assert "tokencx_ready_models 0.0" in stray.http.get("/metrics").text
    wait_until(lambda: all("TOKENCX_HOME" in each.log.read_text() for each in strays))
    for _ in range(5):
        assert ask(api, encode(picture()), target=0).is_success
    assert not alive.exists()
    assert not (other / "computed").exists()

    for each in (worker, api):
        each.send_signal(15)
    wait_until(lambda: stray.http.get("/readyz").is_success or time.sleep(0.1))
    assert ask(stray, encode(picture()), target=0).is_success
