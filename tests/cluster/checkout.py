"""The shop's application. It answers each line with what its database, found by name, says."""

import signal
import socket
import socketserver
import sys
from contextlib import suppress


class Sale(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            answer = b"no-database\n"
            with suppress(OSError), socket.create_connection(("database", 5432), 5) as database:
                database.sendall(line)
                answer = database.recv(100)
            self.wfile.write(answer)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
socketserver.ThreadingTCPServer.daemon_threads = True
socketserver.ThreadingTCPServer(("", 8080), Sale).serve_forever()
