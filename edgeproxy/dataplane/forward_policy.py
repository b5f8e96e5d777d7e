"""Keeps Service traffic passing where the host's iptables drop by default, as Docker and ufw have them do."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from edgeproxy.cluster.records import FAMILIES, Family, socket_family
from edgeproxy.dataplane.backend import BackendError
from edgeproxy.dataplane.iptables import accepts
from edgeproxy.dataplane.iptables.chains import Chains
from edgeproxy.dataplane.iptables.flavour import FLAVOURS
from edgeproxy.dataplane.iptables.tools import Tools
from edgeproxy.dataplane.marks import Marks
from edgeproxy.dataplane.model import Balance, Frontend, Vip
from edgeproxy.dataplane.nftables import requests
from edgeproxy.runtime.context import Context
from edgeproxy.runtime.tasks import Wakeup, in_thread

_CHECK_SECONDS = 5  # iptables tells nobody of a change.

log = logging.getLogger(__name__)


class _FilterTable:
    """The filter table of one family, in one flavour of iptables."""

    def __init__(self, family: Family, tools: Tools) -> None:
        self.family, self.tools = family, tools
        self._written: Chains | None = None
        self._generation = 0  # Of nftables, when this table was last found right.

    def may_be_wrong(self, wanted: Chains) -> bool:
        """Whether the table may be wrong. This runs no program, so it costs an idle node next to nothing."""
        if self.tools.legacy:
            return self.tools.has_loaded("filter")
        with suppress(BackendError):  # The kernel has no nftables.
            if (wanted, generation := requests.generation()) != (self._written, self._generation):
                if set(requests.chain_names(socket_family(self.family), "filter")) & set(accepts.BUILT_IN):
                    return True
                self._written, self._generation = wanted, generation
        return False

    def put_right(self, wanted: Chains) -> bool:
        """Bring our chains and their jumps up to date. Return whether anything changed. It blocks."""
        generation = 0 if self.tools.legacy else requests.generation()
        if script := accepts.script(wanted, self.tools.save("filter"), rewrite=wanted != self._written):
            self.tools.restore(script)
        self._written, self._generation = wanted, generation
        return bool(script)


class ForwardPolicy:
    def __init__(self, context: Context) -> None:
        self._context, self._marks = context, Marks(context.config.proxy.mark_mask)
        self._tables = list(_filter_tables())
        self._unmasqueraded: set[Vip] = set()
        self._health_check_ports: Collection[int] = ()
        self._wakeup = Wakeup()

    def follow(self, changes: Mapping[Vip, Frontend | None], health_check_ports: Collection[int]) -> None:
        local = {vip for vip, new in changes.items() if new and isinstance(new.outside, Balance)}
        gone = (changes.keys() - local) & self._unmasqueraded
        if gone or not local <= self._unmasqueraded or health_check_ports != self._health_check_ports:
            self._unmasqueraded -= gone
            self._unmasqueraded |= local
            self._health_check_ports = health_check_ports
            self._wakeup()

    async def run(self) -> None:
        while True:
            await self._wakeup.wait(_CHECK_SECONDS)
            await self.put_right()

    async def put_right(self) -> None:
        proxy = self._context.config.proxy
        for table in self._tables:
            vips = [vip for vip in self._unmasqueraded if vip.family == table.family]
            wanted = accepts.rules(vips, self._health_check_ports, self._marks) if proxy.enabled else {}
            if self._context.config.wireguard.enabled:
                wanted = accepts.with_wireguard(wanted)
            failure = None
            try:
                if table.may_be_wrong(wanted) and await in_thread(table.put_right, wanted):
                    log.debug("followed the policies of %s", table.tools.name)
            except BackendError as error:
                failure = f"Service traffic is lost if it drops by default: {error}"
            self._context.problems.set("ForwardPolicyFailed", table.tools.name, failure)


def remove() -> list[str]:
    """Say what was there."""
    return [
        f"the chains {accepts.PREFIX}* of {table.tools.name}"
        for table in _filter_tables()
        if table.may_be_wrong({}) and table.put_right({})
    ]


def _filter_tables() -> Iterator[_FilterTable]:
    for family in FAMILIES:
        for flavour in FLAVOURS:
            with suppress(BackendError):  # Its tools are not installed. `doctor` finds what that costs.
                yield _FilterTable(family, Tools(family, flavour))
