"""A Service's own records, for people."""

from ipaddress import ip_address

from edgeproxy.cluster.records import Key
from edgeproxy.dns import message as m
from edgeproxy.dns.zone import Zone
from edgeproxy.scope.view import ViewReader

_TYPES = {m.CNAME: "CNAME", m.A: "A", m.AAAA: "AAAA"}


def answers_for(view: ViewReader, domain: str, key: Key) -> list[str]:
    """Such as ["A 10.96.0.20"] or ["CNAME example.com."], else ["NXDOMAIN"]. With no state, ["SERVFAIL"]."""
    zone = Zone(view, domain)
    lines = []
    for qtype, mnemonic in _TYPES.items():
        answer = zone.lookup((key[1], key[0], "svc", *zone.origin), qtype, [])
        assert isinstance(answer, m.Answer)  # Only an alias leads outside, and the loop ends at one.
        if answer.rcode != m.NOERROR:
            return ["NXDOMAIN" if answer.rcode == m.NXDOMAIN else "SERVFAIL"]
        for (value,) in (record.data for record in answer.records):
            if not isinstance(value, bytes):
                return [f"{mnemonic} {'.'.join(value)}."]
            lines.append(f"{mnemonic} {ip_address(value)}")
    return lines
