"""Stands between a member and a real etcd, and loses or delays the transactions that a test chooses."""

import base64
import contextlib
import http.server
import json
import threading

import httpx
from harness import PATIENCE_S


class EtcdRelay:
    def __init__(self, etcd_url, host):
        self.etcd = httpx.Client(base_url=etcd_url, timeout=PATIENCE_S)
        self.key, self.hold = None, None
        self.caught = []
        relay = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if reply := relay.pass_on(self.path, body):
                    with contextlib.suppress(OSError):  # the member has given up
                        self.wfile.write(b"HTTP/1.0 %d \r\n\r\n%s" % (reply.status_code, reply.content))

        self.server = http.server.ThreadingHTTPServer((host, 0), Handler)
        self.url = f"http://{host}:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    @contextlib.contextmanager
    def catching(self, key, hold=lambda: None):
        """Cuts off the transactions that write `key`, once `hold` returns. Yields functions that deliver them."""
        self.caught = []
        self.hold, self.key = hold, base64.b64encode(key).decode()
        try:
            yield self.caught
        finally:
            self.key = None

    def pass_on(self, path, body):
        def deliver():
            return self.etcd.post(path, content=body)

        operations = json.loads(body).get("success", [])
        written = [
            (each.get("request_put") or each.get("request_delete_range") or {}).get("key") for each in operations
        ]
        if self.key not in filter(None, written):
            return deliver()
        self.caught.append(deliver)
        self.hold()
        return None

    def close(self):
        self.server.shutdown()
        self.server.server_close()
        self.etcd.close()
