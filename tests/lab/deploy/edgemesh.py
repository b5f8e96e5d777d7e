"""What EdgeMesh puts on a node, for want of the real one."""

# Its link, and the rule that sends a Service's port to a listener of its own.
LEFTOVERS = """
ip link add edgemesh0 up type bridge
ip address add 169.254.96.16/32 dev edgemesh0
iptables -t nat -N KUBE-PORTALS-CONTAINER || true
iptables -t nat -I PREROUTING -j KUBE-PORTALS-CONTAINER
iptables -t nat -A KUBE-PORTALS-CONTAINER -d 10.96.0.20 -p tcp --dport 80 -j DNAT --to 169.254.96.16:40080
"""

# It holds port 53, and answers on that listener.
AGENT = """
import socket
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("169.254.96.16", 53))
listener = socket.create_server(("169.254.96.16", 40080))
while True:
    with listener.accept()[0] as connection:
        connection.recv(100)
        connection.sendall(b"edgemesh\\n")
"""
