"""A scripted model behind OpenAI's interface, which remembers what it was asked and what it answered."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ModelServer(ThreadingHTTPServer):
    """`script` maps a request's messages to the reply. `calls` holds each request with its choice."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.calls, self.lock = script, [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            number = len(self.server.calls)
            message = {"role": "assistant"} | self.server.script(request["messages"], number)
            token = {"token": "a", "logprob": -1 / (number + 3), "bytes": None, "top_logprobs": []}
            choice = {"index": 0, "message": message, "token_ids": [number], "logprobs": {"content": [token]}}
            self.server.calls.append((request, choice))
        answer = {"id": "1", "object": "chat.completion", "created": 1, "model": request["model"]}
        answer["choices"] = [choice | {"finish_reason": "tool_calls" if "tool_calls" in message else "stop"}]
        answer["usage"] = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        body = json.dumps(answer | {"prompt_token_ids": [1, 2, number]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(script):
    with ModelServer(script) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
