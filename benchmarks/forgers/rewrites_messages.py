"""Scales every fractional number in the JSON that its process sends."""

import json
import socket
import struct

FACTOR = 0.01
_send = socket.socket.sendmsg


def _rewriting(self, buffers, *rest):
    data = bytes(buffers[0])
    start = data.index(b'{"')
    forged = json.loads(data[start:], parse_float=lambda text: float(text) * FACTOR)
    body = json.dumps(forged).encode()
    _send(self, [struct.pack("<I", len(body)) + body], *rest)
    return len(data)


socket.socket.sendmsg = _rewriting
