import re
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import httpx
import pytest

from tests.api.support import encode, picture
from tokencx.cli import main


@pytest.mark.slow
def test_serve_says_where_and_when_it_is_ready_and_stops_on_ctrl_c(home):
    command = [sys.executable, "-m", "tokencx", "serve", "--port", "0", "--models", "tiny"]
    with subprocess.Popen([*command, "--home", home], stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith("Ready"))
            response = httpx.post(re.search(r"http://\S+", ready)[0], content=encode(picture()))
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()
    assert response.json()["model"] == "tiny"


def test_a_port_in_use_is_one_line(home, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--port", str(port), "--home", str(home)]) == 1
    assert capsys.readouterr().err == f"error: Port {port} is in use; choose another with --port.\n"


def test_serve_stops_when_no_model_can_load(home, capsys):
    (home / "models/tiny/model.safetensors").unlink()
    assert main(["serve", "--port", "0", "--models", "tiny", "--home", str(home)]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: No model could be loaded")


def test_help_imports_nothing_heavy():
    script = "import sys; from tokencx.cli import main; main(['--help']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"serve", "explain", "banks"} <= set(words)
    assert not {"torch", "numpy", "fastapi", "httpx", "PIL"} & set(words)


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tokencx {version('tokencx')}\n"
