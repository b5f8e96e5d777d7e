"""What goes inside the TLS stream: each of WireGuard's messages, after its length in two bytes. No I/O."""

import hashlib

MAX_MESSAGE = 2048  # Above any that WireGuard makes for a device with Ethernet's MTU.

_INITIATION, _RESPONSE, _COOKIE, _DATA = (bytes((kind, 0, 0, 0)) for kind in (1, 2, 3, 4))
_SIZES = {_INITIATION: (148, 148), _RESPONSE: (92, 92), _COOKIE: (64, 64), _DATA: (32, MAX_MESSAGE)}


class FrameError(ValueError):
    pass


def protocol_name(public_key: str) -> str:
    """What a client offers by ALPN. As with WireGuard, whoever lacks the rendezvous's key gets no reply."""
    return f"edgeproxy/1/{hashlib.blake2s(public_key.encode(), digest_size=12, person=b'alpn').hexdigest()}"


def is_message(datagram: bytes) -> bool:
    least, most = _SIZES.get(datagram[:4], (1, 0))
    return least <= len(datagram) <= most


def is_answer(message: bytes) -> bool:
    """Whether WireGuard sends this only to a peer. Under load it sends a cookie before it has checked."""
    return not message.startswith(_COOKIE)


def pack(message: bytes) -> bytes:
    return len(message).to_bytes(2) + message


class Splitter:
    """Between calls it holds less than one frame."""

    def __init__(self) -> None:
        self.held = b""

    def feed(self, piece: bytes) -> list[bytes]:
        stream, messages, start = self.held + piece, [], 0
        while start + 2 <= len(stream):
            size = stream[start] << 8 | stream[start + 1]
            if size > MAX_MESSAGE:
                raise FrameError(f"a frame of {size} bytes is too long")
            if (end := start + 2 + size) > len(stream):
                break
            if not is_message(message := stream[start + 2 : end]):
                raise FrameError("a frame is not one of WireGuard's messages")
            messages.append(message)
            start = end
        self.held = stream[start:]
        return messages
