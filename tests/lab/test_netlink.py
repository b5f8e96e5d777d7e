from edgeproxy.host import links, netlink


def test_a_dump_that_the_kernel_marks_as_interrupted_is_read_again(lab, monkeypatch):
    """A deletion between two datagrams shifts the kernel's place in its list, and so skips an address."""
    node = lab.site("shop").node("a1")
    addresses = [f"198.18.{number // 250}.{number % 250 + 1}" for number in range(2000)]
    node.ip(*(f"address add {each}/32 dev eth0" for each in addresses))
    receive, datagrams = netlink.receive, []

    def deleting_once(sock):
        datagrams.append(sock)
        if len(datagrams) == 2:
            node.ip(f"address delete {addresses[0]}/32 dev eth0")
        return receive(sock)

    monkeypatch.setattr(netlink, "receive", deleting_once)
    with node.entered():
        found = {each.address for each in links.read_addresses()}
    assert found & set(addresses) == set(addresses[1:])
