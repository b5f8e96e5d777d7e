"""What an operator does on a node."""

import http.client
import json
import socket

import dns.exception
import dns.message
import dns.query
from prometheus_client.parser import text_string_to_metric_families

from edgeproxy.lab.waiting import wait_for


def command(node, *arguments):
    return node.attempt("edgeproxy", *arguments, "--state-dir", node.state_dir)


def report(node, *arguments):
    done = command(node, *arguments, "-o", "json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def get(node, path, port=10256):
    """(status, body), or (None, "") if nothing listens."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with node.socket(socket.AF_INET, socket.SOCK_STREAM) as connection.sock:
        connection.sock.settimeout(20)
        try:
            connection.sock.connect(("127.0.0.1", port))
        except ConnectionRefusedError:
            return None, ""
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_ready(node):
    wait_for(lambda: get(node, "/readyz")[0] == 200, "the agent to be ready", seconds=60, every=0.1)


def metric(node, series, port=10249, **labels):
    families = text_string_to_metric_families(get(node, "/metrics", port)[1])
    samples = [each for family in families for each in family.samples if each.name == f"edgeproxy_{series}"]
    return next((each.value for each in samples if labels.items() <= each.labels.items()), None)


def resolve(host, name, server="169.254.96.16", timeout=2):
    """The addresses, or None if no answer comes."""
    with host.entered():
        try:
            reply = dns.query.udp(dns.message.make_query(name, "A"), server, timeout)
        except (OSError, dns.exception.Timeout):
            return None
    return [each.address for records in reply.answer for each in records]
