"""Separate hosts on one machine: each has its own network stack and host name, and a bridge joins them.

The bridge is made in the namespace that tests/cluster/run gives the tests, which leads nowhere else.
"""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jobs import wait_until

HOSTS = {"n1": "10.77.0.1", "n2": "10.77.0.2", "n3": "10.77.0.3"}
BRIDGE = "10.77.0.254"


def run(*command, **options):
    return subprocess.run(
        [*map(str, command)], check=True, capture_output=True, text=True, timeout=30, **options
    ).stdout


class Network:
    def __init__(self, folder, stack: ExitStack):
        links = {each["ifname"] for each in json.loads(run("ip", "-json", "link", "show", "up"))}
        assert links == {"lo"}, "start these tests with `make test-slurm`, which gives them a network of their own"
        self.environment = {key: value for key, value in os.environ.items() if key != "GLOO_SOCKET_IFNAME"}
        self._holders = {}
        names = folder / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in HOSTS.items()))
        run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        run("ip", "address", "add", f"{BRIDGE}/24", "dev", "switch")
        for name, address in HOSTS.items():
            holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "inf"]))
            stack.callback(holder.kill)
            wait_until(lambda holder=holder: os.path.realpath(f"/proc/{holder.pid}/exe").endswith("sleep"))
            self._holders[name] = holder.pid
            peer = "peer", "name", "eth0", "netns", holder.pid
            run("ip", "link", "add", "name", name, "up", "master", "switch", "type", "veth", *peer)
            set_up = f"hostname {name}; mount --bind $0 /etc/hosts; ip address add {address}/24 dev eth0; "
            run(*self.on(name), "bash", "-ec", set_up + "ip link set lo up; ip link set eth0 up", names)

    def on(self, host):
        """The words that run a command on a host."""
        return "nsenter", f"--target={self._holders[host]}", "--net", "--uts", "--mount", f"--wd={Path.cwd()}"

    @contextmanager
    def losing(self, host, percent):
        """The bridge drops that share of the packets to and from a host, at random. It tells neither end."""
        rules = "".join(f"{way} {host} numgen random mod 100 <= {percent - 1} counter drop; " for way in ("iif", "oif"))
        run(
            "nft",
            "-f",
            "-",
            input=f"table bridge faults {{ chain lossy {{ type filter hook forward priority 0; {rules}}}\n}}",
        )
        try:
            yield
            self.dropped = sum(
                part["counter"]["packets"]
                for each in json.loads(run("nft", "--json", "list", "ruleset"))["nftables"]
                for part in each.get("rule", {}).get("expr", ())
                if "counter" in part
            )
        finally:
            run("nft", "delete", "table", "bridge", "faults")
