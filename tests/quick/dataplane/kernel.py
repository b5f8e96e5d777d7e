"""A back end that keeps its rules in a dictionary. tests/lab has the same cases on the real ones."""

from edgeproxy.dataplane.backend import BackendError


class Kernel:
    drift_check_seconds = 5
    drift_check_blocks = False

    def __init__(self):
        self.frontends, self.host_rules = {}, None
        self.calls = []
        self.refused_calls, self.refused_services = set(), set()
        self.drift = ""

    def take_calls(self):
        calls, self.calls = self.calls, []
        return " ".join(calls)

    def _call(self, name, frontends=()):
        self.calls += [name] * (name != "try_out")
        if name in self.refused_calls or any(each.service in self.refused_services for each in frontends):
            raise BackendError("no")

    def rewrite(self, frontends, pod_cidrs):
        self._call("rewrite", frontends)
        before, self.frontends = self.frontends, {each.vip: each for each in frontends}
        return {vip for vip in before if vip.protocol == "udp"}

    def update(self, changes):
        self._call("update", [new for _, new in changes if new])
        for old, new in changes:
            assert self.frontends.pop((old or new).vip, None) == old
            if new:
                self.frontends[new.vip] = new

    def write_host_rules(self, rules):
        self._call("host")
        self.host_rules = rules

    def try_out(self, frontends):
        self._call("try_out", frontends)

    def drifted(self):
        drift, self.drift = self.drift, ""
        return drift

    def remove(self):
        self._call("remove")
        self.frontends, self.host_rules = {}, None
