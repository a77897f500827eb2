"""The manual's Kustomize overlay against a real Kubernetes API server, which has no nodes."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import yaml

from tests.api.support import wait_until
from tests.deploy.cluster import ROOT, find_program, free_port
from tests.manual import blocks
from tokencx_core.settings import Settings


def _start_api_server(folder, stack):
    """Start etcd and kube-apiserver on loopback, and return a function that runs kubectl."""
    etcd, peer, port = free_port(), free_port(), free_port()
    key, tokens = folder / "accounts.key", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
    tokens.write_text("trial,trial,1,system:masters\n")
    commands = {
        "etcd": f"""--data-dir={folder}/etcd --listen-peer-urls=http://127.0.0.1:{peer}
            --listen-client-urls=http://127.0.0.1:{etcd}
            --advertise-client-urls=http://127.0.0.1:{etcd}""",
        "kube-apiserver": f"""--etcd-servers=http://127.0.0.1:{etcd} --cert-dir={folder}
            --bind-address=127.0.0.1 --secure-port={port} --advertise-address=127.0.0.1
            --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --token-auth-file={tokens} --service-account-issuer=trial
            --service-account-key-file={key} --service-account-signing-key-file={key}""",
    }
    for program, flags in commands.items():
        log = stack.enter_context((folder / f"{program}.log").open("w"))
        process = subprocess.Popen([find_program(program), *flags.split()], stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)

    def kubectl(*words, **options):
        access = f"""--server=https://127.0.0.1:{port} --token=trial --cache-dir={folder}/cache
            --certificate-authority={folder}/apiserver.crt"""
        command = [find_program("kubectl"), *access.split(), *words]
        return subprocess.run(command, capture_output=True, text=True, **options)

    wait_until(lambda: kubectl("get", "--raw=/readyz").returncode == 0)
    return kubectl


def accepted(folder):
    """The manual's overlay is applied to a real Kubernetes API server, with strict validation."""
    shutil.copytree(ROOT / "kubernetes", folder / "kubernetes")
    (overlay := folder / "my-cluster").mkdir()
    (overlay / "kustomization.yaml").write_text(*blocks(ROOT / "docs/kubernetes.md", "yaml"))
    with ExitStack() as stack:
        kubectl = _start_api_server(folder, stack)
        built = [*yaml.safe_load_all(kubectl("kustomize", overlay, check=True).stdout)]
        # The definitions of KEDA's resources come with KEDA, which is not installed.
        standard = [item for item in built if not item["apiVersion"].startswith("keda.sh/")]
        kubectl("create", "namespace", "tokencx", check=True)
        policy = "pod-security.kubernetes.io/warn=restricted"
        kubectl("label", "namespace", "tokencx", policy, check=True)
        strict = ("apply", "--validate=strict", "--warnings-as-errors", "--filename=-")
        applied = kubectl(*strict, input=yaml.safe_dump_all(standard))
        listed = kubectl("get", "deployments", "--namespace=tokencx", "--output=json", check=True)
    pods = [item["spec"]["template"]["spec"] for item in json.loads(listed.stdout)["items"]]
    variables = {entry["name"] for pod in pods for entry in pod["containers"][0]["env"]}
    known = {f"TOKENCX_{name.upper()}" for name in Settings.model_fields}
    unknown = sorted(name for name in variables - known if name.startswith("TOKENCX_"))
    figures = {"objects": len(standard), "errors": applied.stderr, "unknown_settings": unknown}
    return applied.returncode == 0 and len(pods) == 3 and not unknown, figures
