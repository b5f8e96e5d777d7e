"""The gateway's timings, in seconds. No I/O."""

from typing import NamedTuple


class Timings(NamedTuple):
    # The survey.
    look: float = 4  # Between looks at the LAN, at least. A large group looks less often.
    urgent_look: float = 1  # The same, while VRRP is not heard and only the looks show who holds what.
    election: float = 2  # From a change to the next look. An election has ended by then.
    answer: float = 0.25  # The wait for answers to one ARP probe or neighbour solicitation.
    hearing: float = 1  # Between counts of the packets that a link has received.

    # The holder. Another member answers within `watchdog` + 0.5 (VRRP's skew) + `contest` of a hang.
    heartbeat: float = 0.5  # From the agent to keepalived's watchdog.
    watchdog: float = 2.5  # An agent or a keepalived that has stood still for this long has hung.
    contest: float = 1.5  # How long a winner leaves an address to another that answers: three more adverts.
    quick_answer: float = 0.05  # Like `answer`, for the four questions that a winner asks first.
    announcements: tuple[float, ...] = (0.3, 0.7)  # The pauses between a new holder's first ones.
    renew: float = 2  # Between renewals of an address's lease.
    lease: int = 6  # The lifetime of an address, which outlasts a renewal that is late by `watchdog`.
    restart: float = 2  # Between starts of keepalived, at least.
    handover: int = 15  # The lease that is left to a successor, which may be short of processor time.
    linger: float = 2  # Once a successor is ready, for its keepalived to send the first advert.

    # A member whose fault comes back within `forget` is trusted again only after a wait.
    forget: float = 60
    distrust: float = 30
    max_distrust: float = 960
