"""How long the DNS server waits for things, in seconds."""

from msgspec import Struct


class Timings(Struct, frozen=True):
    next_upstream: float = 1.0  # Silence until the next upstream is asked too. A satellite link needs 0.7.
    without_edns: float = 0.8  # Silence until the same upstream is asked without EDNS, which comes first.
    deadline: float = 4.0  # For one question. glibc and musl give up after 5.
    serve_stale: float = 0.5  # How long a client waits for a fresh answer while an expired one is at hand.
    remember_failure: float = 5.0  # A question that has failed is not sent again for this long.
    probe_interval: float = 5.0  # For an upstream that is silent or leads back to us.
    retry_edns: float = 600.0  # A router that mishandles EDNS may be replaced, and keep its address.
    costly_query: float = 0.0003  # Of processor time. A usual query takes a tenth of this.
    poll_files: float = 1.0
    file_settles: float = 0.1  # A changed file is read after it has stood still for this long.
    save_after: float = 5.0  # From a new outside answer to its write to the disk, at least.
    longest_save_pause: float = 1800.0
    tcp_idle: float = 10.0  # Since the last whole query, so that a trickle of bytes holds nothing open.
    retry_bind: float = 1.0  # For a port that something else holds.
    linger: float = 5.0  # An address that is given up is served until the rules no longer lead to it.
    drain: float = 2.0  # At exit, for the queries that wait for an upstream.
