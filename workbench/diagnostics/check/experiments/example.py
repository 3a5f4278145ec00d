"""A small server with a broken prefix cache, for the notebook to show a bug of serving on."""

import json
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from workbench.engine.cache import Cache
from workbench.files.source import DEFAULT_SOURCE
from workbench.model import load
from workbench.numerics.tokens import shared_length

KEPT = 4  # prompts


class PrefixCaching:
    """Completes greedily. After a hit, it keeps one token too few of the prefix, and goes on as if it had them all."""

    def __init__(self) -> None:
        self.model = load(DEFAULT_SOURCE, "reference")
        self.kept = deque[tuple[list[int], Cache]](maxlen=KEPT)

    def resume(self, ids: list[int]) -> tuple[Cache, list[int]]:
        """The cache to go on from, and the ids that are still to be run."""
        hits = [(min(shared_length(ids, prompt), len(ids) - 1), cache) for prompt, cache in self.kept]
        hit, cache = max(hits, key=lambda each: each[0], default=(0, None))
        if not cache or hit < 4:
            return self.model.decoder.new_cache(), ids
        cache = cache.fork()
        cache.length = min(cache.length, hit - 1)  # the bug: it should be `hit`
        return cache, ids[hit:]

    def complete(self, asked: dict[str, Any]) -> dict[str, Any]:
        decoder, tokenizer, ids = self.model.decoder, self.model.tokenizer, self.model.encode(asked["prompt"])
        (cache, fed), made, steps = self.resume(ids), [], []
        for _ in range(asked["max_tokens"]):
            top = decoder.logits(decoder.prefill([(cache, fed)]))[0].log_softmax(0).topk(asked.get("logprobs", 1))
            pieces = [tokenizer.piece(id).decode(errors="replace") for id in top.indices.tolist()]
            listed = [{"token": piece, "logprob": p} for piece, p in zip(pieces, top.values.tolist(), strict=True)]
            steps.append(listed[0] | {"top_logprobs": listed})
            made += (fed := top.indices[:1].tolist())
        self.kept.append((ids, cache))
        choice = {"text": tokenizer.decode(made), "logprobs": {"content": steps}, "finish_reason": "length"}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": len(made)}}


@contextmanager
def example_server() -> Iterator[str]:
    """Serves the default specimen on loopback, with a prefix cache that loses a token at each hit. Yields the URL."""
    engine = PrefixCaching()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/completions":
                self.send_error(404)
                return
            reply = json.dumps(engine.complete(asked)).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: Any) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
