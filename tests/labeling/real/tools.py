"""The real tools under .tools/, which the make targets install."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[3] / ".tools"


def needs(target):
    return pytest.mark.skipif(not os.environ.get("REAL_TOOLS"), reason=f"run by `make {target}`")


def run_in(tool, script, given, env=None):
    """Runs a script in a tool's environment. It reads `given`, and leaves its answer in `found`."""
    whole = f"import json, sys\ngiven = json.load(sys.stdin)\n{script}\n"
    whole += "print()\nprint(json.dumps(found))"
    done = subprocess.run(
        [TOOLS / tool / "bin/python", "-I", "-c", whole],
        input=json.dumps(given),
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def running(command, port, log, env=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **(env or {})},
        )
    try:
        while True:
            assert process.poll() is None, log.read_text()[-4000:]
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.3)
        yield
    finally:
        process.kill()
        process.wait()
