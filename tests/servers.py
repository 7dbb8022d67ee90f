"""A mock of an OpenAI-compatible server, on the loopback address."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **message):
    """A raw body, whose message may have other fields such as `reasoning`."""
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return json.dumps({"choices": [choice]}).encode()


@contextmanager
def mock_server(respond, whole=False, intercept=lambda request, headers: None):
    """`respond(prompt)` gives a reply's text, an HTTP status, or a raw body. Yields the URL and the requests seen.

    With `whole`, it is given all the messages. `intercept` sees each request and its headers first, and may answer in
    the place of `respond`. Either may give a status with an error's message, and `respond` False to hang up.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = request["messages"] if whole else request["messages"][0]["content"]
            seen.append((prompt, self.headers["Authorization"]))
            body = intercept(request, self.headers) or respond(prompt)
            if body is False:
                return
            status = 200
            if isinstance(body, int):
                body = (body, "")
            if isinstance(body, tuple):
                status = body[0]
                body = json.dumps({"error": {"message": body[1]}}).encode()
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
