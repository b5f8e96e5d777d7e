"""What belongs to the node and to no Service: DNS, hops, health checks, 127.0.0.1 and the host's firewall."""

import logging
from collections.abc import Mapping

from edgeproxy.cluster.records import Key
from edgeproxy.dataplane import backends
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.dns.service import DnsPath
from edgeproxy.dataplane.forward_policy import ForwardPolicy
from edgeproxy.dataplane.health_checks import Check, HealthChecks
from edgeproxy.dataplane.localhost import LocalhostLinks
from edgeproxy.dataplane.model import FAR_LINK, HOP_LINK, WIREGUARD_LINK, HostRules
from edgeproxy.host import sysctls
from edgeproxy.host.monitor import HostMonitor
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread, run_together

_HOP_LINKS = (HOP_LINK, FAR_LINK, WIREGUARD_LINK)

log = logging.getLogger(__name__)


class NodeRules:
    def __init__(
        self, context: Context, host: HostMonitor, dns: DnsPath, health_checks: HealthChecks
    ) -> None:
        self.dns, self.health_checks = dns, health_checks
        # Under --dns-conntrack, the last agent may have taken kube-dns's queries in its Services' rules. So
        # our DNS rules are written before those are replaced, or queries would briefly reach kube-dns's pods.
        self.go_first = context.config.dns.conntrack
        self._context, self._host = context, host
        self.forward_policy, self._localhost = ForwardPolicy(context), LocalhostLinks(context, host)
        self._has_services, self._tidied = Wakeup(), Wakeup()

    @property
    def allows_services(self) -> bool:
        """Whether the Services' rules can be written without cutting off a hop, or the takeover of DNS."""
        knows_hops = self._context.findings.latest.hops is not None
        # The rules that keep a flow on its encrypted hop are written together with DNS's.
        waits_for_dns = self.go_first or self._context.config.wireguard.enabled
        return knows_hops and self._host.known and not (waits_for_dns and self.dns.rules() is None)

    def wanted(self, checks: Mapping[Key, Check]) -> HostRules | None:
        """None until DNS's rules are known, and those of a tunnel that the last agent left."""
        dns, hops = self.dns.rules(), self._context.findings.latest.hops
        if dns is None or (hops is None and any(map(self._host.facts.link, _HOP_LINKS))):
            return None
        return HostRules(
            dns=dns,
            health_check_ports=tuple(sorted({check.port for check in checks.values()})),
            localhost_node_ports=self._context.config.proxy.localhost_node_ports,
            hops=hops.value.rules if hops else None,
        )

    async def before_write(self, rules: HostRules | None) -> bool:
        """Add the addresses that the rules lead to. Return whether that succeeded."""
        return rules is None or await self.dns.before_rules(rules.dns)

    async def after_write(self, rules: HostRules | None) -> bool:
        """Remove the addresses that no rule leads to any more. Return whether that succeeded."""
        return rules is None or await self.dns.after_rules(rules.dns)

    async def tidy_up(self, seconds: float) -> None:
        """Call it once the Services' rules are in place. Until then, what the last agent left must stay."""
        self._has_services()
        await self._tidied.wait(seconds)

    async def run(self, backend_name: str) -> None:
        self._has_services, self._tidied = Wakeup(), Wakeup()
        await run_together(
            {
                "dns path": self.dns.run(),
                "localhost": self._localhost.run(),
                "firewall": self._keep_firewall(backend_name),
            }
        )

    async def _keep_firewall(self, backend_name: str) -> None:
        await self._has_services.wait()
        if self._context.config.proxy.enabled:
            sysctls.tune(self._context.config.sysctl_dir)
        await self.forward_policy.put_right()
        try:
            for removed in await in_thread(backends.remove_rules, backend_name):
                log.info("removed %s, left by another back end", removed)
        except BackendError as error:
            log.warning("cannot remove the rules of another back end: %s", error)
        self._tidied()
        await self.forward_policy.run()
