"""Servers on loopback that misbehave, and a proxy that plays the rest of the network."""

import socketserver
import ssl
import threading

# This name is never looked up: the proxy answers for it.
FAR = "far.invalid"


def answer(body=b"", status=200, *lines, length=True):
    head = [f"HTTP/1.1 {status} Status", "Connection: close", *lines]
    head += [f"Content-Length: {len(body)}"] * length
    return "\r\n".join([*head, "", ""]).encode() + body


class Script(socketserver.ThreadingTCPServer):
    """`reply(target, headers)` returns the bytes of an answer, or an iterator of them.

    As a proxy it is given whole URLs, also for https, for which it has a certificate.
    """

    daemon_threads = True

    def __init__(self, reply, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.certificate, self.seen = reply, certificate, []
        self.url, self.over = f"http://127.0.0.1:{self.server_address[1]}", threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def drip(self, start):
        yield start
        while not self.over.wait(0.02):
            yield b" "

    def logins(self, scheme):
        sent = (head.get("authorization") for url, head in self.seen if url.startswith(scheme))
        return set(filter(None, sent))

    def handle_error(self, request, client_address):
        pass  # A client that gave up.


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        line, (method, target, headers) = self.request, _read(self.request)
        if method == "CONNECT":
            line.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.server.certificate)
            line = context.wrap_socket(line, server_side=True)
            _, path, headers = _read(line)
            target = f"https://{target.removesuffix(':443')}{path}"
        self.server.seen.append((target, headers | {"method": method}))
        reply = self.server.reply(target, self.server.seen[-1][1])
        with line:
            for part in [reply] if isinstance(reply, bytes) else reply:
                line.sendall(part)


def _read(line):
    with line.makefile("rb") as stream:
        method, target, _ = stream.readline().decode().split()
        pairs = (text.decode().partition(":") for text in iter(stream.readline, b"\r\n"))
        headers = {name.lower(): value.strip() for name, _, value in pairs}
        stream.read(int(headers.get("content-length", 0)))
    return method, target, headers
