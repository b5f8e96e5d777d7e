"""The gateway's timings, in seconds. No I/O."""

from typing import NamedTuple


class Timings(NamedTuple):
    # The survey.
    look: float = 4  # Between looks at the LAN, at least. A large group looks less often.
    urgent_look: float = 1  # The same, while the looks stand in for the election.
    election: float = 2  # After news, there may be a new holder by then.
    answer: float = 0.25  # The wait for answers to one ARP probe or neighbour solicitation.
    hearing: float = 1  # Between counts of the packets that a link has received.

    # The holder.
    retry: float = 0.25
    lease: int = 15  # The lifetime of an address, so that it leaves a node whose agent has died.
    renew: float = 5
    announcements: tuple[float, ...] = (0.3, 0.7, 2.0)  # The pauses between a new holder's first ones.
    restart: float = 2  # Between starts of keepalived, at least.
    regain: float = 3  # For a keepalived that has just started to win what this node already holds.
    linger: float = 2  # For a successor's keepalived to speak. Until then the old one speaks for this node.
