"""docs/http.md, with real Traefik, a real API server and real agents."""

import re
from types import SimpleNamespace

import pytest

from edgeproxy.lab import objects
from edgeproxy.lab.network import CLUSTER_CIDRS
from edgeproxy.lab.waiting import wait_equal
from tests.lab.control_plane import API_URL
from tests.lab.deploy.manual import ROOT, Reader
from tests.lab.http.front_door import BACKEND_PORT, Browser, Traefik, backends
from tests.lab.site.gateways import one_holder
from tests.lab.site.group import wait_until_ready

GATEWAY, TILL = "192.168.1.100", "till.shop.example"
CHECKOUTS = {"checkout-1", "checkout-2"}


def new_certificate(lab, name):
    certificate, key = lab.folder / f"{name}.crt", lab.folder / f"{name}.key"
    lab.router.run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *(
            "-subj",
            f"/CN={name}",
            "-addext",
            f"subjectAltName=DNS:{TILL}",
            "-keyout",
            key,
            "-out",
            certificate,
        ),
    )
    return {"CERTIFICATE": str(certificate), "KEY": str(key)}


@pytest.fixture
def shop(api, lab):
    """Two nodes with a checkout each, and a far site with pods of both Services."""
    site, far = lab.site("shop"), lab.site("far").node("far-1")
    nodes = site.node("shop-1"), site.node("shop-2")
    api.apply(*(objects.node(node, node.site.name) for node in lab.nodes))
    with backends() as serve:

        def start_pods():
            checkouts = [serve(node.pod(f"checkout-{node.name[-1]}", 2)) for node in nodes]
            return (
                checkouts,
                [serve(nodes[0].pod("stock", 3))],
                [node.pod(f"door-{node.name}", 4) for node in nodes],
            )

        checkouts, stock, doors = start_pods()
        for name, pods in (("checkout", checkouts), ("stock", stock)):
            everywhere = [*pods, serve(far.pod(f"far-{name}"))]
            api.apply(
                objects.service(name, ports=[{"name": "http", "port": 80}]),
                objects.endpoint_slice(
                    name, everywhere, slice_ports=[{"name": "http", "port": BACKEND_PORT}]
                ),
            )
        reader = Reader(api)
        reader.given |= new_certificate(lab, "first")
        reader.follow("http.md", "Set it up")
        traefik = Traefik(api, lab.folder)
        api.apply(objects.endpoint_slice("front-door", doors, slice_ports=traefik.ports))
        flags = (
            *api.agent_flags,
            "--gateway-cidr=192.168.1.96/28",
            f"--cluster-cidr={','.join(CLUSTER_CIDRS)}",
        )
        yield SimpleNamespace(
            lab=lab,
            site=site,
            nodes=nodes,
            doors=doors,
            reader=reader,
            traefik=traefik,
            flags=flags,
            start_pods=start_pods,
        )
    api.kubectl("delete", "--ignore-not-found", "daemonset,configmap,secret,ingress", "front-door")


def test_routes_stay_in_the_site_and_come_back_after_an_offline_reboot(api, shop):
    def start(doors):
        agents = [node.start_agent(*shop.flags) for node in shop.nodes]
        for door in doors:
            shop.traefik.start(door)
        wait_until_ready(*agents)
        one_holder(shop.nodes, GATEWAY)
        return agents

    till = shop.site.outsider("till")
    plain, secure = Browser(till, GATEWAY), Browser(till, GATEWAY, shop.reader.given["CERTIFICATE"])

    def check_routes(secure):
        for browser in (plain, secure):
            wait_equal(lambda: browser.answers(TILL), CHECKOUTS, 60)  # noqa: B023
            assert browser.answers(TILL) == CHECKOUTS and browser.seen_as == till.ip4
            assert browser.answers(f"{TILL}/stock/42") == {"stock"}
            assert browser.chat(f"{TILL}/stock/live", "hello") == "stock hello"
        assert plain.answers("aisle-3.signs.shop.example") == {"stock"}
        assert plain.answers("other.example", 1) == {404}

    agents = start(shop.doors)
    check_routes(secure)
    probe = shop.traefik.container["readinessProbe"]["httpGet"]
    assert Browser(shop.nodes[0], f"{shop.doors[0].ip4}:{probe['port']}").answers(f"x{probe['path']}", 1) == {
        "OK"
    }

    shop.reader.given |= new_certificate(shop.lab, "renewed")
    shop.reader.type(
        "kubectl create secret tls front-door --cert $CERTIFICATE --key $KEY --dry-run=client -o yaml"
        " | kubectl replace -f -"
    )
    shop.traefik.project()
    secure = Browser(till, GATEWAY, shop.reader.given["CERTIFICATE"])
    wait_equal(lambda: secure.answers(TILL), CHECKOUTS, 30)

    shop.site.cut_uplink()
    for node, agent in zip(shop.nodes, agents, strict=True):
        agent.stop()
        node.reboot()
    start(shop.start_pods()[2])
    check_routes(secure)

    holder = one_holder(shop.nodes, GATEWAY)
    holder.unplug()
    wait_equal(lambda: secure.answers(TILL), CHECKOUTS - {f"checkout-{holder.name[-1]}"}, 60)


def test_ingress_objects_stay_in_scope_only_with_the_setting_that_the_page_names(api, shop):
    backend = {"service": {"name": "checkout", "port": {"number": 80}}}
    rule = {"host": TILL, "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}}
    ingress = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "front-door"}}
    api.apply(ingress | {"spec": {"rules": [rule]}})
    (setting,) = re.findall(r"`(--providers.kubernetesingress.*?)`", (ROOT / "docs/http.md").read_text())
    provider = {"endpoint": API_URL, "token": api.token, "certauthfilepath": api.ca_file}
    common = [
        each for each in shop.traefik.container["args"] if each.startswith(("--global", "--serverstransport"))
    ]
    common += [f"--providers.kubernetesingress.{key}={value}" for key, value in provider.items()]
    node, door = shop.nodes[0], shop.doors[0]
    agent = node.start_agent(*shop.flags)
    shop.traefik.start(door, *common, "--entrypoints.http.address=:8001")
    shop.traefik.start(door, *common, "--entrypoints.http.address=:8002", setting)
    wait_until_ready(agent)
    by_default, with_it = (Browser(node, f"{door.ip4}:{port}") for port in (8001, 8002))
    wait_equal(lambda: by_default.answers(TILL), {*CHECKOUTS, "far-checkout"}, 60)
    wait_equal(lambda: with_it.answers(TILL), CHECKOUTS, 60)
    assert with_it.answers(TILL) == CHECKOUTS

    # The only stock of the shop goes, and the example's routes refuse rather than use the far site's.
    shop.traefik.start(door)
    example = Browser(node, f"{door.ip4}:8000")
    wait_equal(lambda: example.answers(f"{TILL}/stock/"), {"stock"}, 60)
    path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/stock-v4"
    api.request("PATCH", path, {"endpoints": api.find(path)["endpoints"][1:]})
    wait_equal(lambda: example.answers(f"{TILL}/stock/"), {502}, 30)
