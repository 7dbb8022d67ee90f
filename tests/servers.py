"""A mock of an OpenAI-compatible server, on the loopback address."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def mock_server(respond, whole=False):
    """`respond(prompt)` gives a reply's text, an HTTP status, or a raw body. Yields the URL and the requests seen.

    With `whole`, it is given all the messages.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            prompt = prompt if whole else prompt[0]["content"]
            seen.append((prompt, self.headers["Authorization"]))
            body = respond(prompt)
            status, body = (body, b"{}") if isinstance(body, int) else (200, body)
            if isinstance(body, str):
                body = json.dumps({"choices": [{"message": {"role": "assistant", "content": body}}]}).encode()
            self.send_response(status)
            for name, value in (
                ("Content-Type", "application/json"),
                ("Content-Length", len(body)),
                ("retry-after-ms", 1),
            ):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()
