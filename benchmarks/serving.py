"""Replies a second on loopback, beside `transformers serve`, and then under overload. See docs/performance.md."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.request import urlopen

import psutil
from openai import AsyncOpenAI

from megaplato.config import GB
from megaplato.ingest.chitchat import read_chitchat
from megaplato.serving.app import MOST_REQUESTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, ROUNDS, WAVES = 32, 3, 4
REQUESTS = {1: 8, 16: 48}  # in a round, by the number of clients
# By default its cache takes most of the machine's memory, and it is slower.
PEERS_CACHE = "--cb-num-blocks=64", "--cb-max-batch-tokens=1024"
BIN = Path(sys.executable).parent


class Server(NamedTuple):
    process: psutil.Process
    port: int
    model: str

    def send_signal(self, number: int) -> None:
        """To all its processes. transformers keeps its model in a second one."""
        os.killpg(self.process.pid, number)


@contextmanager
def started(command: list[str], model: Path, log: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)
    server = Server(psutil.Process(process.pid), port, str(model))
    try:
        while not is_healthy(port):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            server.send_signal(signal.SIGKILL)
        process.wait()


def is_healthy(port: int) -> bool:
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


async def replies(server: Server, prompts: list[str], clients: int) -> tuple[list[str], int]:
    """Each client sends its next prompt as soon as it has a reply. Returns the replies, and their tokens."""
    texts = dict.fromkeys(prompts, "")
    unsent = iter(prompts)
    tokens = 0

    async def client(api: AsyncOpenAI) -> None:
        nonlocal tokens
        for prompt in unsent:
            completion = await api.chat.completions.create(
                model=server.model, messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=TOKENS
            )
            texts[prompt] = (completion.choices[0].message.content or "").strip()
            tokens += completion.usage.completion_tokens if completion.usage else 0

    async with AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0) as api:
        await asyncio.gather(*(client(api) for _ in range(clients)))
    return list(texts.values()), tokens


def compare(servers: dict[str, Server], prompts: Iterator[str]) -> None:
    """The servers take turns on the same prompts, while the others are paused. The first one is megaplato."""
    rates: dict[tuple[str, int], list[float]] = {(name, clients): [] for name in servers for clients in REQUESTS}
    written: dict[str, list[str]] = {name: [] for name in servers}
    tokens: Counter[str] = Counter()
    warm_up = list(islice(prompts, 4))
    for server in servers.values():
        asyncio.run(replies(server, warm_up, len(warm_up)))
        server.send_signal(signal.SIGSTOP)
    for _ in range(ROUNDS):
        for clients, count in REQUESTS.items():
            chosen = list(islice(prompts, count))
            for name, server in servers.items():
                server.send_signal(signal.SIGCONT)
                start = time.perf_counter()
                texts, count_of_tokens = asyncio.run(replies(server, chosen, clients))
                rates[name, clients].append(count / (time.perf_counter() - start))
                server.send_signal(signal.SIGSTOP)
                written[name] += texts
                tokens[name] += count_of_tokens

    ours = next(iter(servers))
    print(f"Replies a second, as the median of {ROUNDS} rounds, with the least and the most")
    for name in servers:
        rounds = {clients: rates[name, clients] for clients in REQUESTS}
        cells = (f"{n:2} client(s): {median(r):.2f} ({min(r):.2f} to {max(r):.2f})" for n, r in rounds.items())
        same = sum(one == other for one, other in zip(written[name], written[ours], strict=True))
        total = len(written[name])
        print(f"{name:42}{'   '.join(cells)}   {tokens[name] / total:.1f} tokens, {same}/{total} as megaplato's")
    many = median(rates[ours, 16])
    best_peer = max(median(rates[name, 16]) for name in servers if name != ours)
    print(f"16 clients get {many / median(rates[ours, 1]):.2f} times what one does,", end=" ")
    print(f"and {many / best_peer:.2f} times what the fastest peer gives them.")
    servers[ours].send_signal(signal.SIGCONT)


async def status_of(port: int, prompt: str) -> tuple[int, float]:
    """Over a bare connection, since the SDK would queue most of a flood itself. It gives the seconds too."""
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS // 2}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\n\r\n".encode() + body)
    response = await reader.read()
    writer.close()
    return int(response.split()[1]), time.perf_counter() - start


async def wave(server: Server, prompts: list[str]) -> None:
    answers = asyncio.gather(*(status_of(server.port, prompt) for prompt in prompts))
    peak = 0
    while not answers.done():
        peak = max(peak, server.process.memory_info().rss)
        await asyncio.sleep(0.1)
    statuses = Counter(status for status, _ in answers.result())
    slowest = max(seconds for status, seconds in answers.result() if status == 503)
    print(f"statuses {dict(statuses)}, the slowest 503 in {slowest:.2f} s, a peak of {peak / GB:.2f} GB")
    assert statuses.keys() == {200, 503}


def overload(server: Server, prompts: Iterator[str]) -> None:
    probe = list(islice(prompts, 4))
    before = asyncio.run(replies(server, probe, 1))
    count = 10 * MOST_REQUESTS
    print(f"\n{WAVES} waves of {count:,} requests at once, from {server.process.memory_info().rss / GB:.2f} GB")
    for _ in range(WAVES):
        asyncio.run(wave(server, list(islice(prompts, count))))
    assert is_healthy(server.port) and asyncio.run(replies(server, probe, 1)) == before
    print("Afterwards it is healthy, and gives the replies that it gave before.")


def main() -> None:
    process = psutil.Process()
    _, most_files = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (most_files, most_files))  # a wave has more connections than the usual limit
    texts = (message.text for message in read_chitchat())
    prompts = iter(dict.fromkeys(text for text in texts if 40 <= len(text) <= 200))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        model, exported = Path(scratch, "model"), Path(scratch, "exported")
        megaplato = str(BIN / "megaplato")
        subprocess.run([megaplato, "import", "hf", MODEL, "--out", model], check=True)
        subprocess.run([megaplato, "export", model, "--format=hf", "--out", exported], check=True)
        peer = [str(BIN / "transformers"), "serve", str(exported), "--device=cpu", "--dtype=float32"]
        commands = {
            "megaplato serve": [megaplato, "serve", str(model), "--device=cpu"],
            "transformers serve": peer,
            "transformers serve --continuous-batching": [*peer, "--continuous-batching", *PEERS_CACHE],
        }
        servers = {
            name: running.enter_context(started(command, exported, Path(scratch, f"{number}.log")))
            for number, (name, command) in enumerate(commands.items())
        }
        compare(servers, prompts)
        overload(servers["megaplato serve"], prompts)


if __name__ == "__main__":
    main()
