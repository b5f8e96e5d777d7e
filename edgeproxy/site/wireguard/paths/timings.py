from msgspec import Struct


class Timings(Struct, frozen=True):
    """In seconds."""

    # Between echoes to a rendezvous. They are most of an idle node's bytes, and TLS doubles their size.
    # Under 10 s, WireGuard adds no keepalives of its own.
    keepalive: float = 8
    keepalive_over_tls: float = 9.5
    echo: float = 2  # Between echoes on a path with traffic.
    retry: float = 0.5  # For an echo or a message that has no answer.
    silence: float = 4  # A path has failed when so long passes without an answer.
    idle: float = 20  # Without traffic, a direct path is given up before a NAT can forget it.
    session: float = 180  # WireGuard's sessions last no longer.

    call: float = 2  # Between the first two calls to a peer. It doubles.
    handshake: float = 3  # For so long, a further call leaves alone the handshake that the last one began.
    max_call: float = 3600
    release: float = 86400  # A quiet caller is kept as long as connection tracking keeps its connections.
    client_silence: float = 40  # Over the 25 s keepalive that a node's device sends without its agent.

    search: float = 4  # How long one search for a direct path lasts.
    search_again: float = 15  # After one that found nothing. It doubles.
    max_search_again: float = 150
    mute: float = 1  # How long a peer's relayed packets are dropped, when its path becomes direct.

    size_try: float = 0.25
    size_check: float = 4  # While large packets flow, between checks that they still fit.
    size_raise: float = 300  # Likewise, between tries of larger ones.

    read_busy: float = 1  # Between readings of the device, for each 200 peers.
    read_idle: float = 10
    pace: float = 0.05  # Between batches of greetings and calls to idle peers.
