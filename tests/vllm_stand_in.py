"""What GRPO uses of a vLLM server, on the loopback, with transformers and PEFT in place of its engine.

The paths, the fields and their limits are those of vllm/entrypoints in vLLM 0.36.
"""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import support
import torch

_COMPLETION_FIELDS = {
    "model",
    "prompt",
    "n",
    "seed",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "logprobs",
}
_COMPLETION_FIELDS |= {"repetition_penalty", "presence_penalty", "frequency_penalty", "stop_token_ids", "ignore_eos"}
_COMPLETION_FIELDS |= {"return_token_ids"}


class VllmStandIn:
    """`shift` is added to every log-probability that it reports."""

    def __init__(self, folder, shift=0.0):
        self._folder, self._shift, self._lock = folder, shift, threading.Lock()
        self.answered, self.restarts_after, self.dies_after = 0, math.inf, math.inf
        self._start_afresh()

    def __enter__(self):
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                with stand_in._lock:
                    reply = stand_in._reply(self.path.partition("?")[0], body)
                if reply:
                    self.send_response(reply[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(reply[1]).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _start_afresh(self):
        self._model, self.adapters, self._cache_is_stale = support.load_reference(self._folder), {}, False

    def _reply(self, path, body):
        """None closes the connection without a word."""
        if self.answered >= self.dies_after:
            return None
        if self.answered >= self.restarts_after:
            self.restarts_after = math.inf
            return self._start_afresh()
        if path == "/v1/load_lora_adapter":
            self.adapters[body["lora_name"]] = support.load_reference(self._folder, body["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            return (200 if self.adapters.pop(body["lora_name"], None) else 404), {}
        elif path == "/collective_rpc" and body["method"] == "reload_weights":
            self._model, self._cache_is_stale = support.load_reference(body["kwargs"]["weights_path"]), True
        elif path == "/reset_prefix_cache":
            self._cache_is_stale = False
            return 200, {"success": True}
        elif path == "/v1/completions":
            if body.keys() != _COMPLETION_FIELDS or self._cache_is_stale or not 0 <= body["seed"] < 2**63 - body["n"]:
                return 400, {}
            if (model := self.adapters.get(body["model"]) if body["model"] else self._model) is None:
                return 404, {}
            self.answered += 1
            return 200, {"choices": [self._choice(model, body, index) for index in reversed(range(body["n"]))]}
        elif path != "/v1/models":
            return 404, {}
        return 200, {}

    @torch.no_grad()
    def _choice(self, model, body, index):
        generator, ids, scores = torch.Generator().manual_seed(body["seed"] + index), [], []
        while len(ids) < body["max_tokens"] and not set(ids[-1:]) & set(body["stop_token_ids"]):
            logits = model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logs = (logits / (body["temperature"] or 1)).log_softmax(0)
            ids.append(int(logs.exp().multinomial(1, generator=generator) if body["temperature"] else logs.argmax()))
            scores.append(float(logs[ids[-1]]) + self._shift)
        reason = "stop" if ids[-1] in body["stop_token_ids"] else "length"
        return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": scores}, "finish_reason": reason}
