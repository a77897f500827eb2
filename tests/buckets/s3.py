"""A real S3 server on loopback, behind a proxy that can delay, break and record its requests."""

import asyncio
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote

import httpx

from tests.deploy.cluster import find_program

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
_PORTS = ("master", "volume", "filer", "s3")


def environment(endpoint):
    """Dummy credentials, and nothing that could lead a client to another host."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class SeaweedFS:
    def __init__(self, folder):
        self._folder = folder

    def __enter__(self):
        with ExitStack() as held:
            listeners = [
                held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)
            ]
            ports = [listener.getsockname()[1] for listener in listeners]
        self._filer, self.port = ports[2:4]
        admin = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
        admin["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (self._folder / "s3.json").write_text(json.dumps({"identities": [admin]}))
        flags = [f"-{name}.port={ports[at]}" for at, name in enumerate(_PORTS)]
        flags += [f"-{name}.port.grpc={ports[at + 4]}" for at, name in enumerate(_PORTS)]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
        flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"]
        flags += ["-volume.max=32", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"]
        flags += ["-filer.saveToFilerLimit=4096"]
        with (self._folder / "log").open("w") as log:
            command = [find_program("weed"), "server", *flags]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self._client = httpx.Client(trust_env=False, timeout=60)
        give_up = time.monotonic() + 90
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > give_up:
                self.__exit__()
                raise RuntimeError((self._folder / "log").read_text()[-2000:])
            time.sleep(0.1)
        return self

    def __exit__(self, *_):
        self._client.close()
        self._process.kill()
        self._process.wait()
        # It leaves a Unix socket for each of its ports.
        for name in set(
            re.findall(r"/tmp/seaweed[\w-]+\.sock", (self._folder / "log").read_text())
        ):
            with suppress(OSError):
                os.unlink(name)  # noqa: PTH108

    def _answers(self):
        with suppress(httpx.TransportError):
            return self._client.get(f"http://127.0.0.1:{self.port}/status").is_success

    def put(self, key, data):
        """Store `bucket/key` through SeaweedFS's own interface, and not the code under test."""
        url = f"http://127.0.0.1:{self._filer}/buckets/{quote(key)}"
        self._client.put(url, content=data).raise_for_status()

    def put_folder(self, prefix, folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())
        return f"s3://{prefix}"


class Proxy:
    """Passes HTTP on to a port.

    Attributes:
        delay: The seconds for which each request is held.
        breaks: Takes a request's first line, and says whether to drop its connection.
        requests: The first line of each request.
        most_at_once: The highest number of requests that were held together.
    """

    def __init__(self, port):
        self._port, self._held = port, 0
        self.reset()

    def reset(self):
        self.delay, self.breaks, self.requests, self.most_at_once = 0, lambda line: False, [], 0

    @contextmanager
    def running(self):
        """Yield the endpoint's URL."""
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))

        async def serve():
            await stop.wait()
            server.close()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        thread = threading.Thread(target=loop.run_until_complete, args=[serve()], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            loop.close()

    async def _serve(self, reader, writer):
        answers, upstream = await asyncio.open_connection("127.0.0.1", self._port)

        async def answer():
            with suppress(OSError):
                while data := await answers.read(2**18):
                    writer.write(data)
                    await writer.drain()
            writer.close()

        answering = asyncio.create_task(answer())
        with suppress(OSError, asyncio.CancelledError):
            while data := await reader.read(2**18):
                if start := re.match(rb"(GET|HEAD|PUT|POST|DELETE) /\S*", data):
                    self.requests.append(line := start[0].decode())
                    if self.breaks(line):
                        break
                    self._held += 1
                    self.most_at_once = max(self.most_at_once, self._held)
                    await asyncio.sleep(self.delay)
                    self._held -= 1
                upstream.write(data)
        answering.cancel()
        writer.close()
        upstream.close()
