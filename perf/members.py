"""How soon a group finds a dead member or a relay, and whether packet loss passes for either."""

import time

from edgeproxy.lab.network import Lab
from edgeproxy.lab.traffic import ask
from edgeproxy.lab.waiting import wait_for
from tests.lab.loss import lossy
from tests.lab.site.group import Group, cut, reaches, unplugged

_POLL_SECONDS = 0.05


def measure(results, quick):
    with Lab() as lab:
        shop = Group(lab, "shop", "a b c")
        a, b, _ = shop.nodes
        client, far = a.pod("client"), b.pod("far")
        name, service = shop.service(a.pod("near"), far, headless=True), shop.service(far)
        shop.start()
        shop.wait_until_acquainted()
        reaches(client, service.ip4, far)

        def in_use():
            return far.ip4 in name.resolve(client)

        def goes_directly():
            return ask(client, service.ip4, 80, timeout=0.1) == ("far", client.ip4)

        with cut(a, b):
            results.add(
                _seconds_until(lambda: ask(client, service.ip4, 80, timeout=0.1).server == "far"), "relay"
            )
        _seconds_until(goes_directly)
        for _ in range(1 if quick else 2):
            with unplugged(b):
                results.add(_seconds_until(lambda: not in_use()), "member-death")
            _seconds_until(lambda: in_use() and goes_directly())
        for percent in (20, 30):
            with lossy(a, percent):
                seen = [time.sleep(_POLL_SECONDS) or in_use() for _ in range(100 if quick else 300)]
            results.add(100 * seen.count(False) / len(seen), "member-out", percent)


def _seconds_until(condition):
    began = time.monotonic()
    wait_for(condition, "the group's verdict", 60, _POLL_SECONDS)
    return time.monotonic() - began
