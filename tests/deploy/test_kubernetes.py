"""Tests the Kubernetes manifests against a real API server. With no kubelet, no pod runs."""

import contextlib
import json
import re
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from batchwire_server.commands.shared_arguments import size
from batchwire_server.service.rpc.grpc_server import ALL_DATASETS
from support.harness import REPOSITORY, free_port, run_python, server_command, tool, wait_until
from support.sharded import write_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key = rsa.generate_private_key(65537, 2048).private_bytes(serialization.Encoding.PEM, *plain)
    (folder / "key.pem").write_bytes(key)
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    etcd = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    api = [
        *(f"--etcd-servers={store}", f"--secure-port={port}", "--bind-address=127.0.0.1"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=certs"),
        *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
        *("--service-account-issuer=test", "--token-auth-file=tokens.csv"),
        *("--service-cluster-ip-range=10.96.0.0/24", "--disable-admission-plugins=ServiceAccount"),
    ]

    def call(*arguments, check=True, **options):
        login = [
            f"--server=https://127.0.0.1:{port}",
            "--token=test-token",
            "--kubeconfig=/dev/null",
        ]
        local = [
            "--insecure-skip-tls-verify",
            f"--cache-dir={folder}/cache",
            "--warnings-as-errors",
        ]
        command = [tool("kubectl"), *login, *local, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert not (check and result.returncode), result.stderr
        return result

    with (
        running([tool("etcd"), *etcd], cwd=folder),
        running([tool("kube-apiserver"), *api], cwd=folder),
    ):
        wait_until(lambda: not call("get", "namespace/default", check=False).returncode, 90)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        call("label", "namespace/default", *levels)
        call("apply", "--validate=strict", "-k", REPOSITORY / "deploy/kubernetes")
        yield call


@pytest.fixture(scope="module")
def pod(kubectl):
    return json.loads(kubectl("get", "deployment/batchwire", "-o=json").stdout)["spec"]["template"][
        "spec"
    ]


def test_the_pod_is_accepted_under_the_restricted_level(kubectl, pod):
    def create(name, spec):
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        return kubectl("create", "-f", "-", input=json.dumps(manifest), check=False)

    assert create("ours", pod).returncode == 0
    assert "violates PodSecurity" in create("loose", {**pod, "securityContext": {}}).stderr
    assert len(kubectl("get", "hpa,pdb,pvc", "-o=name").stdout.split()) == 3
    assert kubectl("get", "service/batchwire", "-o=jsonpath={.spec.clusterIP}").stdout == "None"
    assert pod["containers"][0]["readinessProbe"]["grpc"]["service"] == ALL_DATASETS


def test_the_images_tag_is_this_version(pod):
    version = re.search(r'^version = "(.+)"', (REPOSITORY / "pyproject.toml").read_text(), re.M)[1]
    assert pod["containers"][0]["image"].endswith(f":{version}")


def test_the_state_volume_is_reserved_and_its_budget_fits(pod):
    (container,) = pod["containers"]
    state = next(volume for volume in pod["volumes"] if volume["name"] == "state")
    budget = next(each for each in container["env"] if each["name"] == "BATCHWIRE_STATE_SIZE")
    reserved = container["resources"]["requests"]["ephemeral-storage"]
    assert size(budget["value"]) < size(state["emptyDir"]["sizeLimit"]) <= size(reserved)


def test_the_manifests_own_arguments_start_a_server(kubectl, pod, image, network):
    node, trainer = network.add_host(), network.add_host()
    (container,) = pod["containers"]
    keys = image.root / "keys"
    url = server_command("url", "--keys", keys, "--host", node.address)
    secret = next(volume["secret"] for volume in pod["volumes"] if "secret" in volume)
    kubectl("create", "secret", "generic", secret["secretName"], f"--from-file={keys}")
    keys.chmod(0o755)
    # Give the files the owner and mode with which the kubelet mounts them.
    for path in keys.iterdir():
        shutil.chown(path, 0, pod["securityContext"]["fsGroup"])
        path.chmod(secret["defaultMode"])
    shutil.copytree(REPOSITORY / "deploy/demo", image.root / "data", dirs_exist_ok=True)
    user = "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    ports = {
        container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")
    }
    probe = [
        *trainer.prefix,
        *image.command(["batchwire-server", "health", f"{node.address}:{ports.pop()}"]),
    ]
    with running(
        [*node.prefix, *image.command(container["command"] + container["args"], user)], cwd="/"
    ) as server:
        wait_until(
            lambda: (
                server.poll() is not None
                or not subprocess.run(probe, capture_output=True, cwd="/").returncode
            ),
            90,
        )
        code = "import batchwire, sys; print(batchwire.datasets(sys.argv[1])[0].name)"
        assert (run_python(code, url, prefix=trainer.prefix), ports) == ("shapes\n", set())


def test_the_prepare_job_shares_the_servers_state_and_its_arguments_run(kubectl, image):
    kubectl("create", "namespace", "large")
    kubectl("label", "namespace/large", "pod-security.kubernetes.io/warn=restricted")
    kubectl("apply", "-n=large", "--validate=strict", "-k", REPOSITORY / "deploy/prepare")
    job, servers = (
        json.loads(kubectl("get", "-n=large", name, "-o=json").stdout)["spec"]
        for name in ("job/batchwire-prepare", "deployment/batchwire")
    )
    ours, theirs = (each["template"]["spec"] for each in (job, servers))
    assert all(volume in theirs["volumes"] for volume in ours["volumes"])
    (container,) = ours["containers"]
    for key in ("image", "env"):
        assert container[key] == theirs["containers"][0][key]
    write_shards(image.root / "data/shards", "tar")
    arguments = [each.replace("$(JOB_COMPLETION_INDEX)", "3") for each in container["args"]]
    command = image.command(container["command"] + arguments)
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    shutil.rmtree(image.root / "data/shards")
    assert done.stdout == f"shards: part 3/{job['completions']} is prepared\n", done.stderr
