"""KubeEdge's own cloudcore and edgecore, from a folder of binaries. edgecore runs no pods."""

import base64
import json
import re
from pathlib import Path

from edgeproxy.lab.network import CLOUD_ADDRESS
from edgeproxy.lab.waiting import wait_for
from tests.lab.kubeedge.cloud import SYNCS

# Both write to fixed paths, so each gets an /etc and a /var of its own, and the files of a pod's account.
_PRIVATE = """
mkdir -p "$0/etc" "$0/work" "$0/var"
mount -t overlay etc -o "lowerdir=/etc,upperdir=$0/etc,workdir=$0/work" /etc
account="$0/var/run/secrets/kubernetes.io/serviceaccount" && mkdir -p "$account" && cp "$1" "$account/ca.crt"
mount --bind "$0/var" /var && shift && exec "$@"
"""
_FORWARD = "type filter hook forward priority 0"
_TOKEN = "/api/v1/namespaces/kubeedge/secrets/tokensecret"


class RealKubeEdge:
    """`StandIn` describes the interface."""

    relay_seconds = 10

    def __init__(self, binaries, api, node, as_node=False, checks_tokens=False, heartbeat=1, beside=None):
        """`beside` is another of these, whose cloudcore this node joins."""
        self.api, self.node = api, node
        self.url = f"{'https' if checks_tokens else 'http'}://127.0.0.1:10550"
        self._binaries, self._gates = Path(binaries), {"requireAuthorization": checks_tokens}
        self._helpers = []
        counters = f"ip saddr {node.ip4} tcp dport 10000 counter; ip daddr {node.ip4} tcp sport 10000 counter"
        node.lab.router.nft(f"table ip uplink-{node.name} {{ chain c {{ {_FORWARD}; {counters}; }}; }}")
        if checks_tokens:
            node.ip("link add edge-dummy0 up type bridge")
            signing = (
                f"--cluster-signing-cert-file={api.ca_file}",
                f"--cluster-signing-key-file={api.folder}/tls.key",
            )
            self._helpers.append(api.start_controller_manager("csrsigning", *signing))
        self._cloudcore = beside._cloudcore if beside else self._start_cloudcore(as_node)
        self._edgecore = self._start_edgecore(heartbeat)
        wait_for(lambda: "start to listen and server at" in self._edgecore.output(), "MetaServer", 90)
        self.wait_connected()

    @property
    def crashed(self):
        return not self._cloudcore.running

    @property
    def sessions_closed(self):
        return self._cloudcore.output().count("is deleted, message for node will be cleaned up")

    @property
    def requests(self):
        asked = re.findall(
            rf"get a Application \(NodeName={self.node.name};Key=(.*?);Verb=(\w+)", self._cloudcore.output()
        )
        parts = ((verb, key.split("/")) for key, verb in asked)
        return [(verb, key[3], "" if key[5] == "null" else key[5]) for verb, key in parts]

    @property
    def uplink_bytes(self):
        counters = self.node.lab.router.run("nft", "list", "table", "ip", f"uplink-{self.node.name}")
        return sum(map(int, re.findall(r"bytes (\d+)", counters)))

    def has_pushed(self, manifest):
        meta = manifest["metadata"]
        record = self.api.find(f"{SYNCS}/namespaces/default/objectsyncs/{self.node.name}.{meta['uid']}")
        return (
            bool(record) and record.get("status", {}).get("objectResourceVersion") == meta["resourceVersion"]
        )

    def withhold(self, manifest):
        path = f"{SYNCS}/namespaces/default/objectsyncs/{self.node.name}.{manifest['metadata']['uid']}/status"
        self.api.request("PATCH", path, {"status": {"objectResourceVersion": str(2**62)}})
        self.cut()  # A session remembers what it has sent, and asks the record only otherwise.
        self.restore()

    def limit_replies(self, size):
        rate = f"{size * 8 // 10}bit"  # MetaServer waits 10 s.
        command = f"tc qdisc add dev {self.node.port} root tbf rate {rate} burst 4k limit 1m"
        self.node.parent.run(*command.split())

    def cut(self):
        """With resets, so that edgecore notices at its next heartbeat."""
        rules = "tcp dport 10000 reject with tcp reset; tcp sport 10000 drop;"
        self.node.lab.router.nft(f"table inet cut {{ chain c {{ {_FORWARD}; {rules} }}; }}")
        wait_for(lambda: not self._is_connected(), "edgecore to notice")

    def restore(self):
        self.node.lab.router.nft("delete table inet cut")
        self.wait_connected()

    def wait_connected(self):
        wait_for(self._is_connected, "edgecore to connect", 90)

    def close(self):
        for process in (self._edgecore, self._cloudcore, *self._helpers):
            process.kill()

    def _is_connected(self):
        log = self._edgecore.output()
        return log.rfind("connect to cloud access successful") > log.rfind("connection is broken")

    def _start_cloudcore(self, as_node):
        if self.api.find(_TOKEN):
            self.api.request("DELETE", _TOKEN)
        modules = {
            "cloudHub": {
                "advertiseAddress": [CLOUD_ADDRESS],
                "unixsocket": {"enable": False},
                "authorization": {"enable": as_node, "debug": False, "modes": [{"node": {"enable": True}}]},
            },
            "dynamicController": {"enable": True},
            "deviceController": {"enable": False},
            "iptablesManager": {"enable": False},
        }
        kubeconfig = self.api.write_kubeconfig("cloudcore", self.api.cloudcore_token)
        config = {
            "kind": "CloudCore",
            "apiVersion": "cloudcore.config.kubeedge.io/v1alpha1",
            "modules": modules,
        }
        config["kubeAPIConfig"] = {"kubeConfig": str(kubeconfig)}
        return self._start(self.api.netns, "cloudcore", config)

    def _start_edgecore(self, heartbeat):
        secret = wait_for(lambda: self.api.find(_TOKEN), "cloudcore's token", 90, every=0.2)
        wait_for(lambda: ":10002" in self.api.netns.run("ss", "-Hltn"), "cloudcore's ports", 90, every=0.2)
        modules = {
            "edged": {"enable": False, "hostnameOverride": self.node.name, "nodeIP": self.node.ip4},
            "eventBus": {"enable": False},
            "deviceTwin": {"enable": False},
            "edgeHub": {
                "heartbeat": heartbeat,
                "token": base64.b64decode(secret["data"]["tokendata"]).decode(),
                "httpServer": f"https://{CLOUD_ADDRESS}:10002",
                "websocket": {"enable": True, "server": f"{CLOUD_ADDRESS}:10000"},
            },
            "metaManager": {
                "metaServer": {
                    "enable": True,
                    "serviceAccountIssuers": ["https://kubernetes.default.svc"],
                    "apiAudiences": ["https://kubernetes.default.svc"],
                    "serviceAccountKeyFiles": [str(self.api.ca_file)],
                }
            },
        }
        config = {
            "kind": "EdgeCore",
            "apiVersion": "edgecore.config.kubeedge.io/v1alpha2",
            "modules": modules,
        }
        return self._start(self.node, "edgecore", config)

    def _start(self, netns, program, config):
        folder = self.node.lab.folder / f"{netns.name}-{program}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"featureGates": self._gates}))
        command = (self._binaries / program, "--config", folder / "config.json")
        private = ("unshare", "--mount", "sh", "-ec", _PRIVATE, folder, self.api.ca_file)
        process = netns.start(program, *private, *command)
        if netns is not self.node:  # A failed test shows the logs in its lab's folder.
            (self.node.lab.folder / f"{program}.log").symlink_to(process.log)
        return process
