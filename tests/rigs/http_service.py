"""The base of the tests' own HTTP servers."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service:
    """An HTTP server on loopback. `answer(request)` gives the status, headers and body."""

    def __enter__(self):
        owner, self.requests = self, []

        class Handler(BaseHTTPRequestHandler):
            def handle_one(self):
                owner.requests.append((self.command, self.path, dict(self.headers)))
                with suppress(ConnectionError):
                    status, headers, body = owner.answer(self)
                    self.send_response(status)
                    for name, value in {"Content-Length": len(body), **headers}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(b"" if self.command == "HEAD" else body)

            def body(self):
                return self.rfile.read(int(self.headers["Content-Length"] or 0))

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_one  # noqa: N815

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
