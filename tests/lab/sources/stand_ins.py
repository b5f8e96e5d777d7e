"""OpenYurt's YurtHub, in front of a real API server. Paths are those of openyurtio/openyurt at fbefb6ba."""

from tests.lab.sources.relay import Relay

HUB = "169.254.2.1"


class YurtHub(Relay):
    """pkg/yurthub/proxy/proxy.go and local/local.go. `stale` holds the lists that it serves offline."""

    def __init__(self, api, netns=None, port=0):
        self.online = True
        self.stale = {}
        self.user_agents = set()
        super().__init__(api, netns, port)

    def go_offline(self):
        """Open watches fall silent. Any other request still ends, as the real hub fails or finishes it."""
        self.online = False
        self.muted |= {each for each in list(self.open) if each.is_watch}

    def serve(self, request):
        product = request.headers["User-Agent"].partition("/")[0]
        self.user_agents.add((product, request.query.get("fieldSelector", "") * (product != "edgeproxy")))
        if self.online and not request.headers["Authorization"]:  # pkg/yurthub/proxy/remote/remote.go
            request.fail(403, message=f'User "system:node:here" cannot list resource "{request.plural}"')
        elif self.online and (product, request.plural) == ("kube-proxy", "endpointslices"):
            request.reply(_forwarded(request.fetch()))
        elif self.online:
            request.forward()
        elif request.is_watch:
            request.start()
            while not (self.online or request.ended.wait(0.05)):
                pass
            request.send(b"")
        elif request.plural in self.stale:
            request.reply(self.stale[request.plural])
        else:
            request.fail(400)  # "can not cache for ..."


def _forwarded(listed):
    """pkg/yurthub/filter/forwardkubesvctraffic/filter.go"""
    for item in listed["items"]:
        if (item["metadata"]["namespace"], item["metadata"]["name"]) == ("default", "kubernetes"):
            item["endpoints"] = [{"addresses": [HUB], "conditions": {"ready": True}}]
            item["ports"][0]["port"] = 10268
    return listed
