import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from redis import Redis

from tests.api.support import wait_until
from tests.deploy.cluster import ROOT, compose_config, find_program
from tokencx_core.broker.layout import connect
from tokencx_core.settings import Settings

needs_compose = pytest.mark.skipif(
    not find_program("docker-compose", "docker"), reason="`make compose` installs docker compose"
)
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()


@needs_compose
def test_only_the_api_is_published_and_only_on_loopback():
    services = compose_config()["services"]
    assert set(services) == {"api", "worker", "build-worker", "redis"}
    published = [(name, p["host_ip"]) for name, s in services.items() for p in s.get("ports", ())]
    assert published == [("api", "127.0.0.1")]
    assert services["worker"]["environment"]["TOKENCX_MODELS"] is None  # so the home's own apply
    assert services["worker"]["build"]["args"] == {"TORCH": "cpu"}
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert service["restart"] == "unless-stopped"
        for name in service.get("environment", {}):
            assert (
                name == "HF_HOME" or name.removeprefix("TOKENCX_").lower() in Settings.model_fields
            )


@needs_compose
def test_the_api_learns_where_it_is_published():
    api = compose_config(TOKENCX_PUBLISHED_ON="0.0.0.0")["services"]["api"]
    assert api["ports"][0]["host_ip"] == api["environment"]["TOKENCX_PUBLISHED_ON"] == "0.0.0.0"


@needs_compose
def test_the_override_gives_both_workers_a_gpu_and_keeps_their_settings():
    services = compose_config("compose.gpu.yaml")["services"]
    for name in ("worker", "build-worker"):
        assert services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert services[name]["build"]["args"] == {"TORCH": "cuda"}
        assert {"TOKENCX_DEVICE", "TOKENCX_REDIS_URL"} <= set(services[name]["environment"])


@needs_compose
def test_the_env_file_may_name_another_redis_and_more_hosts():
    given = {"TOKENCX_REDIS_URL": "rediss://mine:1/2", "TOKENCX_ALLOWED_HOSTS": "xai.example"}
    services = compose_config(**given)["services"]
    for name in ("api", "worker", "build-worker"):
        assert services[name]["environment"]["TOKENCX_REDIS_URL"] == "rediss://mine:1/2"
    hosts = Settings(allowed_hosts=services["api"]["environment"]["TOKENCX_ALLOWED_HOSTS"])
    assert {"api", "xai.example"} < set(hosts.allowed_hosts)


@needs_compose
@pytest.mark.skipif(not find_program("redis-server"), reason="`make redis` installs Redis")
def test_redis_is_reached_only_through_its_socket_and_stores_no_photo():
    services = compose_config()["services"]
    (shared,) = services["redis"]["volumes"]
    assert services["redis"]["network_mode"] == "none"
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        for name in ("api", "worker", "build-worker"):
            (mount,) = [v for v in services[name]["volumes"] if v["source"] == shared["source"]]
            url = services[name]["environment"]["TOKENCX_REDIS_URL"].replace(
                mount["target"], folder
            )
            assert url.startswith(f"unix://{folder}/")
        flags = [word.replace(shared["target"], folder) for word in services["redis"]["command"]]
        with subprocess.Popen([find_program(flags[0]), *flags[1:]], cwd=folder) as server:
            try:
                wait_until(lambda: os.listdir(folder))  # noqa: PTH208
                client = connect(Redis, Settings(redis_url=url))
                client.set("photo", b"pixels")
                assert client.info()["tcp_port"] == 0
            finally:
                server.terminate()
        assert not [path for path in Path(folder).rglob("*") if path.is_file()]


def test_redis_has_the_fix_of_cve_2025_49844():
    version = re.search(r"image: redis:([0-9.]+)", (ROOT / "compose.yaml").read_text())[1]
    assert [*map(int, version.split("."))] >= [7, 4, 6]


def test_the_cpu_image_installs_all_of_the_lock_but_cuda(tmp_path):
    lock = shutil.copy(ROOT / "requirements/worker.lock", tmp_path)
    command = re.search(r"^RUN (grep (.*\\\n)*.*)", DOCKERFILE, re.MULTILINE)[1]
    subprocess.run(command.replace("/tmp/", "./"), shell=True, check=True, cwd=tmp_path)
    whole, torch, cuda, rest = (
        set(re.findall(r"^(\S+)==", (tmp_path / name).read_text(), re.MULTILINE))
        for name in (lock, "torch.lock", "cuda.lock", "rest.lock")
    )
    assert torch == {"torch", "torchvision"}
    assert whole - rest == torch | cuda
    assert whole - rest == {name for name in whole if re.search("^torch|triton|nvidia|cuda", name)}


def test_images_are_pinned_and_end_as_an_ordinary_user():
    text = DOCKERFILE + (ROOT / "compose.yaml").read_text()
    images = set(re.findall(r"^(?:FROM |ARG BASE=| +image: )(\S+)", text, re.MULTILINE))
    images -= {"base", "${BASE}", "torch-${TORCH}"}
    assert [bool(re.search(r"@sha256:[0-9a-f]{64}$", image)) for image in images] == [True, True]
    assert DOCKERFILE.count("\nUSER 10001\n") == DOCKERFILE.count("\nCMD ") == 2


def test_the_api_image_has_the_workers_versions_and_no_torch():
    api, worker = (
        set(
            re.findall(r"^\S+==\S+", (ROOT / f"requirements/{name}.lock").read_text(), re.MULTILINE)
        )
        for name in ("api", "worker")
    )
    assert api < worker, "run: make lock"
    assert not [pin for pin in api if re.match("torch|timm|triton|nvidia|cuda", pin)]
