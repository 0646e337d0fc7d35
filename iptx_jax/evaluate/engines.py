"""The two forms in which people have llama.cpp, its programs and its Python binding, behind one interface."""

import ctypes
import http.client
import json
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from iptx_jax.errors import UserError
from iptx_jax.hub import Location
from iptx_jax.storage import Json

CONTEXT = 2048


class Completion(NamedTuple):
    prefill_seconds: float
    steps: int
    decode_seconds: float
    text: str
    text_tokens: int
    memory: int


class Session(NamedTuple):
    """`complete(prompt, count)` reads the prompt, then takes `count` steps, sampling as llama.cpp does by default."""

    instruction_sets: list[str]
    complete: Callable[[list[int], int], Completion]


def _instruction_sets(system_info: str) -> list[str]:
    return re.findall(r"(\w+) = 1 \|", system_info.rpartition("CPU :")[2])


def _cannot_quantise(kind: str) -> UserError:
    return UserError(f"llama.cpp could not quantise this model to {kind}; choose another --type, such as Q8_0")


class Binding:
    name = "llama-cpp-python"

    def quantise(self, source: Path, out: Path, kind: str) -> None:
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}", -1)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(options)):
            raise _cannot_quantise(kind)

    @contextmanager
    def open(self, path: Path, threads: int, stop_ids: list[int]) -> Iterator[Session]:
        import llama_cpp

        process = psutil.Process()
        memory = -process.memory_info().rss  # Models share this process, so each counts its own calls' growth.
        options: Json = {
            "n_ctx": CONTEXT,
            "n_threads": threads,
            "n_threads_batch": threads,
            "seed": 0,
            "verbose": False,
        }
        with closing(llama_cpp.Llama(str(path), **options)) as model:
            memory += process.memory_info().rss

            def complete(prompt: list[int], count: int) -> Completion:
                nonlocal memory
                model.reset()
                before, started, tokens = process.memory_info().rss, time.perf_counter(), model.generate(prompt)
                ids, first = [next(tokens)], time.perf_counter()
                ids += islice(tokens, count)
                seconds = time.perf_counter() - first
                memory += max(0, process.memory_info().rss - before)
                written = list(takewhile(lambda token: token not in stop_ids, ids))
                text = model.detokenize(written).decode(errors="ignore")
                return Completion(first - started, count, seconds, text, len(written), memory)

            yield Session(_instruction_sets(llama_cpp.llama_print_system_info().decode()), complete)


class Server:
    """llama-server on loopback, for one model."""

    def __init__(self, command: list[str], log: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port, self._key, self.log = probe.getsockname()[1], secrets.token_hex(), log
        address = ["--host", "127.0.0.1", "--port", str(self._port), "--api-key", self._key]
        with log.open("wb") as file:
            self.process = subprocess.Popen([*command, *address], stdout=file, stderr=file)

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with suppress(ConnectionError):
                if self.ask("/health").get("status") == "ok":
                    return
            time.sleep(0.02)
        raise UserError(f"llama-server ended with {self.log.read_text(errors='replace')[-300:]!r}; try a newer one")

    def ask(self, path: str, request: Json | None = None) -> Any:
        return json.loads(self._send(path, request))

    def stream(self, path: str, request: Json) -> list[Json]:
        lines = self._send(path, request | {"stream": True}).splitlines()
        return [json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:")]

    def _send(self, path: str, request: Json | None) -> bytes:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            connection.request("POST" if request else "GET", path, json.dumps(request) if request else None, headers)
            return connection.getresponse().read()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Programs:
    name = "llama-server"

    def __init__(self, folder: Location | None) -> None:
        self._paths = {}
        for program in ("llama-server", "llama-quantize"):
            if not (path := shutil.which(program, path=folder and Path(folder).expanduser())):
                raise UserError(
                    f"{program} is not {f'in {folder}' if folder else 'on PATH'}; "
                    "run `pip install llama-cpp-python`, or give llama.cpp's bin folder with --llama-cpp"
                )
            self._paths[program] = path

    def quantise(self, source: Path, out: Path, kind: str) -> None:
        if subprocess.run([self._paths["llama-quantize"], source, out, kind], capture_output=True).returncode:
            raise _cannot_quantise(kind)

    @contextmanager
    def serve(self, path: Path, *flags: str) -> Iterator[Server]:
        command = [self._paths["llama-server"], "--model", str(path), "--parallel", "1", "--cache-ram", "0", *flags]
        with closing(Server(command, path.with_suffix(".log"))) as server:
            server.wait_until_ready()
            yield server

    @contextmanager
    def open(self, path: Path, threads: int, stop_ids: list[int]) -> Iterator[Session]:
        with self.serve(path, "--ctx-size", str(CONTEXT), "--threads", str(threads), "--gpu-layers", "0") as server:

            def complete(prompt: list[int], count: int) -> Completion:
                request = {"prompt": prompt, "n_predict": count + 1, "seed": 0, "cache_prompt": False}
                # The server gives up at bytes that are not UTF-8, and only a stream has the timings until then.
                events = server.stream("/completion", request | {"ignore_eos": True, "timings_per_token": True})
                times = next((event["timings"] for event in reversed(events) if "timings" in event), None)
                text = "".join(event.get("content", "") for event in events)
                memory = psutil.Process(server.process.pid).memory_info().rss
                if times is None:
                    return Completion(0, 0, 0, "", 0, memory)
                tokens = times["predicted_n"]
                return Completion(
                    times["prompt_ms"] / 1e3, tokens - 1, times["predicted_ms"] / 1e3, text, tokens, memory
                )

            yield Session(_instruction_sets(server.log.read_text(errors="replace")), complete)


def find_engine(folder: Location | None) -> Binding | Programs:
    """The binding goes before programs on PATH: pip builds it for this very CPU, and packages often do not."""
    return Binding() if folder is None and find_spec("llama_cpp") else Programs(folder)
