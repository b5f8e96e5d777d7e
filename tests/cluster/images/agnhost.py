"""Takes the arguments that the tutorial gives agnhost, and answers as the lab's own servers do."""

import signal
import socket
import socketserver
import sys
import threading

NAME = socket.gethostname()


def answer(client):
    return f"{NAME} {client[0].removeprefix('::ffff:')}\n".encode()


class Stream(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            if data.startswith(b"GET "):
                self.request.sendall(f"HTTP/1.0 200 OK\r\n\r\n{NAME}".encode())
                return
            self.request.sendall(answer(self.client_address) * data.count(b"\n"))


class Datagram(socketserver.BaseRequestHandler):
    def handle(self):
        self.request[1].sendto(answer(self.client_address), self.client_address)


def main(command, port=""):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if command == "serve-hostname":
        socketserver.TCPServer.address_family = socket.AF_INET6
        socketserver.TCPServer.request_queue_size = 128
        address = ("::", int(port.removeprefix("--port=")))
        for server in (
            socketserver.ThreadingTCPServer(address, Stream),
            socketserver.UDPServer(address, Datagram),
        ):
            threading.Thread(target=server.serve_forever, args=[None], daemon=True).start()
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
