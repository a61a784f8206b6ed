"""Hosts in network namespaces of their own, joined by a bridge. Needs root and iproute2."""

import os
import subprocess
from types import TracebackType


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


class Host:
    def __init__(self, namespace: str, address: str) -> None:
        self.namespace, self.address = namespace, address
        self.prefix = ["ip", "netns", "exec", namespace]
        """Put it before a command to run that on this host."""


class Network:
    """Nothing of it touches the machine's own interfaces, and all of it goes at the end."""

    def __init__(self) -> None:
        self._switch = f"batchwire{os.getpid()}"
        self._hosts: list[Host] = []

    def __enter__(self) -> "Network":
        ip("netns", "add", self._switch)
        self._on_switch("link", "add", "lan", "up", "type", "bridge")
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for namespace in (*(host.namespace for host in self._hosts), self._switch):
            ip("netns", "delete", namespace)

    def add_host(self) -> Host:
        number = len(self._hosts) + 1
        host = Host(f"{self._switch}-{number}", f"10.77.0.{number}")
        ip("netns", "add", host.namespace)
        self._hosts.append(host)
        peer = ("peer", "name", "eth0", "netns", host.namespace)
        self._on_switch("link", "add", f"port{number}", "type", "veth", *peer)
        self._on_switch("link", "set", f"port{number}", "master", "lan", "up")
        ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            ip("-n", host.namespace, "link", "set", device, "up")
        return host

    def _on_switch(self, *arguments: str) -> None:
        ip("-n", self._switch, *arguments)
