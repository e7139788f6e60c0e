"""Samples on a vLLM server, through its own HTTP interface as of vLLM 0.36. It has not met a real one.

The weights go as files, in a folder that the server must be able to read. Only the leading rank talks to it.
"""

import http.client
import json
import os
import secrets
import shutil
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anygauge.generation.sampler import Completion, Sampling
from anygauge.job.errors import InputError, first_line
from anygauge.job.schema import Job
from anygauge.parallel.world import World
from anygauge.training.batches.source import NoBatch
from anygauge.training.reporting.reporter import Reporter

_REQUESTS_AT_ONCE, _LONGEST_PAUSE, _SECONDS_TO_GREET = 256, 15, 10
_SETTINGS = {
    "/v1/load_lora_adapter": "Start it with --enable-lora, a --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    "/collective_rpc": "Start it with VLLM_SERVER_DEV_MODE=1",
}


class _Lost(Exception):
    """It may be restarting."""


class _Refused(Exception):
    """Asking again would not help."""


def check_server(job: Job) -> None:
    if job.lora and (job.lora.extra_modules or job.model.added_tokens):
        raise InputError("vLLM can't load an adapter with lora.extra_modules or added tokens. Leave out grpo.server.")
    try:
        _request(str(job.grpo.server), "/v1/models", None, _SECONDS_TO_GREET)
    except (_Lost, _Refused) as error:
        raise InputError(f"grpo.server: {job.grpo.server} {error}. Start the server first, or correct that.") from None


@dataclass
class ServerSampler:
    job: Job
    folder: Path  # for the weights
    write_weights: Callable[[Path], None]  # every rank calls it together
    max_positions: int | None
    world: World
    reporter: Reporter
    is_stopping: Callable[[], bool]

    def __post_init__(self) -> None:
        self._adapter: str | None = None  # the one that the server holds

    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[Sequence[int]],
        sampling: Sampling,
        stop: Callable[[], bool],
    ) -> list[Completion]:
        # A new name each time, since the server keeps what it has computed under an adapter's name and path.
        name = self.world.from_leader(lambda: f"anygauge-{secrets.token_hex(8)}")
        self.world.from_leader(self._remove_weights)
        self.write_weights(self.folder / name)
        result = self.world.from_leader(lambda: self._with_patience(name, prompts, seeds, sampling))
        if isinstance(result, str):
            raise NoBatch(f"The vLLM server at {self.job.grpo.server} {result}.")
        return result

    def close(self) -> None:
        if self.world.leads:
            self._unload()
            self._remove_weights()

    def _with_patience(
        self, name: str, prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]], sampling: Sampling
    ) -> list[Completion] | str:
        """Each try sends the weights again: a server that has restarted has lost them."""
        lost_at, pause, limit = None, 1.0, self.job.grpo.server_wait
        while True:
            try:
                ask = partial(self._ask, self._send(name), sampling)
                with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                    return [each for group in pool.map(ask, prompts, seeds) for each in group]
            except _Refused as error:
                return str(error)
            except _Lost as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    self.reporter.warn(f"The vLLM server {error}. Trying again for {limit:g} s (grpo.server_wait).")
                if (left := lost_at + limit - time.monotonic()) <= 0 or self.is_stopping():
                    return str(error)
                time.sleep(min(pause, left))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _send(self, name: str) -> str | None:
        """Returns what a request must name as its model."""
        path = str((self.folder / name).absolute())
        if self.job.lora:
            self._unload()
            self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": True})
            self._adapter = name
            return name
        self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        if b"false" in self._post("/reset_prefix_cache?reset_running_requests=true", {}):
            raise _Lost("still holds keys and values from the old weights")
        return None

    def _ask(self, model: str | None, sampling: Sampling, prompt: list[int], seeds: Sequence[int]) -> list[Completion]:
        """Every setting is given, or the model's generation_config.json would fill it in."""
        room = min(sampling.max_tokens, (self.max_positions or 2**31) - len(prompt))
        body: dict[str, Any] = {"model": model, "prompt": prompt, "max_tokens": room}
        body |= {"n": len(seeds), "seed": seeds[0] % 2**62}  # the server adds each answer's number
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0, "min_p": 0.0}
        body |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        body |= {"stop_token_ids": list(sampling.stop_ids), "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        answer = self._post("/v1/completions", body)
        with suppress(ValueError, KeyError, TypeError):
            choices = sorted(json.loads(answer)["choices"], key=lambda each: each["index"])
            if any(each["finish_reason"] not in ("stop", "length") for each in choices):
                raise _Lost("broke off an answer")
            found = [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]
            if len(found) == len(seeds) and all(0 < len(ids) == len(scores) <= room for ids, scores in found):
                # The sampled tokens' mean surprise is an estimate of the entropy.
                return [Completion(ids, scores, -sum(scores)) for ids, scores in found]
        raise _Refused("did not return each answer's token_ids and logprobs. Upgrade it")

    def _post(self, path: str, body: dict[str, Any]) -> bytes:
        return _request(str(self.job.grpo.server), path, body, self.job.launch.timeout)

    def _unload(self) -> None:
        if self._adapter:
            with suppress(_Lost, _Refused):
                body = {"lora_name": self._adapter}
                _request(str(self.job.grpo.server), "/v1/unload_lora_adapter", body, _SECONDS_TO_GREET)
        self._adapter = None

    def _remove_weights(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _request(server: str, path: str, body: dict[str, Any] | None, seconds: float) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server + path, data, {"Content-Type": "application/json"})
    if key := os.environ.get("VLLM_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=seconds) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        text = f"answered {path} with status {error.code}: {error.read(300).decode(errors='replace')}"
        if path in _SETTINGS:
            text += f". {_SETTINGS[path]}, on a machine that sees the run folder"
        is_passing = error.code >= 500 or error.code == 429 or (error.code == 404 and path == "/v1/completions")
        raise (_Lost if is_passing else _Refused)(text) from None
    except (OSError, http.client.HTTPException) as error:
        raise _Lost(f"does not answer ({first_line(error)})") from None
