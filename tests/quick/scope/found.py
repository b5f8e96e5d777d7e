"""Tells a view what the site would have found."""

from edgeproxy.scope.findings import MemberState, Origin


def dead_nodes(view, names):
    view.findings.set_members(dict.fromkeys(names, (MemberState("dead"), Origin.PROBES)))


def probe_results(view, service, results):
    view.findings.update_probes({service: results}, Origin.PROBES)
