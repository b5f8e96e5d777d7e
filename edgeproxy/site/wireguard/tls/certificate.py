"""The server's TLS settings. Its certificate is made at each start, stays in memory, and proves nothing."""

import os
import ssl

from edgeproxy.runtime import programs

_SECONDS = 30
_REQUEST = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -out -"


def server_context(protocol: str) -> ssl.SSLContext:
    """It blocks. Raises OSError."""
    if not (openssl := programs.find("openssl")):
        raise OSError("the program openssl, which makes the certificate, is not installed")
    made = programs.run([openssl, *_REQUEST.split(), "-subj", "/CN=edgeproxy", "-days", "3650"], _SECONDS)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    context.set_alpn_protocols([protocol])
    with os.fdopen(os.memfd_create("certificate"), "w") as file:
        file.write(made)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
