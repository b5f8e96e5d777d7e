"""How long the sources wait for what, in seconds. A pair is a range, from which a time is drawn at random."""

import random

from msgspec import Struct


class Timings(Struct, frozen=True, kw_only=True):
    # An API server
    connect: float = 5  # For TCP alone. Twice what the last connection took is added, for slow links.
    reply: float = 60  # The longest silence outside a watch. kube-apiserver itself gives up then.
    # The link is dead after this long, and two round trips, with no packet on any connection. The server's
    # retransmissions back off for as long as a cut lasts, so waiting for them would take longer.
    dead_link: float = 15
    page: float = 20  # What a list's page should take, on a thin link.
    page_check: float = 5  # How often a page in progress is judged.
    long_list: float = 10  # A list that takes longer gets a watch beside it.
    lag: float = 30  # A watch may lag this much, or by as long as the last list took if that is more.
    first_backoff: float = 0.5
    max_backoff: float = 8  # With 5 s to connect, the agent is back within 15 s of the link.
    watch: tuple[int, int] = (300, 600)  # How long the server keeps a watch open, as client-go has it.
    # Shorter for the watch on Services: a quiet cluster sends nothing, so only the timely end of a watch
    # proves that a proxy on the way still passes data.
    guard_watch: tuple[int, int] = (120, 180)
    # Longer for Nodes, as the server itself has it: each watch on rows opens with 3 KiB of column headings.
    node_watch: tuple[int, int] = (1800, 3600)
    watch_grace: float = 15  # How late a watch may end.
    shortest_watch: float = 1  # One that ends sooner, with no event, has failed.
    kubeconfig_reload: float = 5  # The least time between two readings: each costs a second of CPU.
    hub_patience: float = 2  # How long a group slice may be missing or behind before the originals are read.
    stale_check: float = 10  # How long one of its endpoints may fail before they are asked about it.
    narrow_originals: float = 10  # How long the watch on those stays wider than it need be.

    # MetaServer and YurtHub
    cloud_check: float = 30  # cloudcore serves all nodes from one goroutine, so this must stay rare.

    # MetaServer alone
    relay: float = 10  # It waits this long for the cloud, and then answers from its own storage.
    denied_retry: float = 30  # Only an administrator ends a denial, and each try crosses the uplink.
    # From a list of originals to their watch, which makes sync records for good. The hub may be on its way.
    watch_originals: float = 30
    replay: float = 1  # A replay has no end marker. One that takes longer only costs another round.
    first_round: float = 2  # The pause after the first round of watches.
    longest_round: tuple[float, float] = (300, 600)
    recount: float = 1  # Between two counts of a kind: time for an event that is on its way.
    relist: tuple[float, float] = (3600, 3 * 3600)  # Only a list mends a change that edgecore has lost.
    node_poll: float = 45  # The poll then waits for the next cloud check, which makes about a minute.
    least_node_poll: float = 5
    node_list: tuple[float, float] = (270, 3600)  # Not drawn: the least and the most between two lists.
    node_list_per_node: float = 30  # A listed Node is about 7 KB, so a large group is listed less often.

    # Files
    file_poll: float = 5  # For what inotify misses: network file systems, a link's target, a missing folder.
    cache_gather: float = 0.2  # From a change to its write. Changes come in bursts.
    cache_rest: float = 2  # The least time between two writes, for the sake of SD cards.
    cache_retry: float = 10
    cache_slow: float = 5  # A read or write that takes longer is reported, and a start stops waiting for it.
    cache_flush: float = 5  # How long the last write may hold up the agent's stop.

    def backoff(self, failures: int) -> float:
        """The pause after that many earlier failures. Jitter keeps a fleet from returning all at once."""
        ceiling = min(self.max_backoff, self.first_backoff * 2.0 ** min(failures, 16))
        return random.uniform(ceiling / 4, ceiling)


DEFAULTS = Timings()
