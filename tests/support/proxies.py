"""A proxy on loopback that speaks both HTTP `CONNECT` and SOCKS 5."""

import base64
import contextlib
import select
import socket
import socketserver
import threading


class Proxy(socketserver.ThreadingTCPServer):
    """Tunnels to the requested port on loopback, whatever host the client names.

    `asked` records each host and port, and `logins` each user name and password.
    """

    daemon_threads = True

    def __init__(self, *, tls=None, refuses=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.asked, self.logins, self.heads = [], [], []
        self.refuses = refuses
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            is_socks = self.rfile.peek(1)[:1] == b"\5"
            host, port = self._read_socks() if is_socks else self._read_connect()
            self.server.asked.append((host, port))
            if self.server.refuses:
                return self.wfile.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                granted = b"HTTP/1.1 200 OK\r\nx-request-id: of-the-proxy\r\n\r\n"
                self.wfile.write(b"\5\0\0\1" + bytes(6) if is_socks else granted)
                self._relay(upstream)

    def _read_connect(self):
        head = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
        self.server.heads.append("\n".join(head))
        for line in head:
            if line.lower().startswith("proxy-authorization:"):
                self.server.logins.append(base64.b64decode(line.split()[-1]).decode())
        host, _, port = head[0].split()[1].rpartition(":")
        return host, int(port)

    def _read_socks(self):
        def counted():
            return self.rfile.read(self.rfile.read(1)[0])

        self.rfile.read(1)
        if 2 in counted():
            self.wfile.write(b"\5\2")
            self.rfile.read(1)
            self.server.logins.append(f"{counted().decode()}:{counted().decode()}")
            self.wfile.write(b"\1\0")
        else:
            self.wfile.write(b"\5\0")
        is_a_name = self.rfile.read(4)[3] == 3
        host = counted().decode() if is_a_name else socket.inet_ntoa(self.rfile.read(4))
        return host, int.from_bytes(self.rfile.read(2))

    def _relay(self, upstream):
        other = {self.connection: upstream, upstream: self.connection}
        while True:
            for source in select.select(other, [], [])[0]:
                if not (data := source.recv(2**16)):
                    return
                other[source].sendall(data)
