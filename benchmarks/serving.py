"""Measures replies a second against `transformers serve`, and then under overload. See docs/performance.md."""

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
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.request import urlopen

import psutil
from openai import AsyncOpenAI

from megaplato.config import GB
from megaplato.ingest.chitchat import read_chitchat
from megaplato.serving.app import MOST_REQUESTS
from megaplato_kernels.linear import has_bf16_matmul

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, ROUNDS, WAVES = 32, 3, 4
REQUESTS = {1: 6, 16: 48}  # requests in a round, for each number of clients
TRIAL_REQUESTS = {1: 3, 16: 16}
# By default, the cache of `transformers serve` takes most of the machine's memory, and the server is slower.
PEERS_CACHE = "--cb-num-blocks=64", "--cb-max-batch-tokens=1024"
BATCHING = "--continuous-batching"
BIN = Path(sys.executable).parent


class ServerProcess(NamedTuple):
    process: psutil.Process
    port: int
    model: str

    def send_signal(self, number: int) -> None:
        """Signals all of the server's processes. transformers keeps its model in a second one."""
        os.killpg(self.process.pid, number)


@contextmanager
def started(command: list[str], model: Path, log: Path) -> Iterator[ServerProcess]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)
    server = ServerProcess(psutil.Process(process.pid), port, str(model))
    try:
        while not is_healthy(port):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.5)
        server.send_signal(signal.SIGSTOP)
        yield server
    finally:
        with suppress(ProcessLookupError):
            server.send_signal(signal.SIGKILL)
        process.wait()


def is_healthy(port: int) -> bool:
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


async def replies(server: ServerProcess, prompts: list[str], clients: int) -> tuple[list[str], int]:
    """Each client sends its next prompt as soon as it has a reply. Returns the replies, and their token count."""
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


class RoundResult(NamedTuple):
    rate: float  # replies a second
    texts: list[str]
    tokens: int


def timed(server: ServerProcess, prompts: list[str], clients: int) -> RoundResult:
    """Times one round of requests. The server is paused at all other times."""
    server.send_signal(signal.SIGCONT)
    start = time.perf_counter()
    texts, tokens = asyncio.run(replies(server, prompts, clients))
    seconds = time.perf_counter() - start
    server.send_signal(signal.SIGSTOP)
    return RoundResult(len(prompts) / seconds, texts, tokens)


def fastest(peers: dict[str, ServerProcess], clients: int, prompts: list[str]) -> str:
    """Returns the name of the fastest server. Each is timed on half of the prompts, after a warm-up on the rest."""
    rates = {}
    for name, server in peers.items():
        timed(server, prompts[::2], clients)
        rates[name] = timed(server, prompts[1::2], clients).rate
        print(f"  trial: {name:60}{rates[name]:6.2f}", flush=True)
    return max(rates, key=rates.__getitem__)


def compare(ours: ServerProcess, peers: dict[str, ServerProcess], clients: int, prompts: Iterator[str]) -> None:
    """Times megaplato and the fastest of the baselines, which take turns on the same prompts."""
    print(f"\nReplies a second for {clients} client(s): the median of {ROUNDS} rounds, and the least and the most")
    trial = list(islice(prompts, 2 * TRIAL_REQUESTS[clients]))
    timed(ours, trial[::2], clients)
    peer = fastest(peers, clients, trial)
    servers = {"megaplato serve": ours, peer: peers[peer]}
    rounds: dict[str, list[RoundResult]] = {name: [] for name in servers}
    for _ in range(ROUNDS):
        chosen = list(islice(prompts, REQUESTS[clients]))
        for name, server in servers.items():
            rounds[name].append(timed(server, chosen, clients))
    total = ROUNDS * REQUESTS[clients]
    for name, own in rounds.items():
        rates, tokens = [each.rate for each in own], sum(each.tokens for each in own) / total
        print(f"{name:69}{median(rates):6.2f} ({min(rates):.2f} to {max(rates):.2f})   {tokens:.1f} tokens a reply")
    our_rate, their_rate = (median(each.rate for each in own) for own in rounds.values())
    our_texts, their_texts = ([text for each in own for text in each.texts] for own in rounds.values())
    same = sum(one == other for one, other in zip(our_texts, their_texts, strict=True))
    print(f"{our_rate / their_rate:.2f} times as many. {same} of the {total} replies are the same.", flush=True)


async def status_of(port: int, prompt: str) -> tuple[int, float]:
    """Returns a request's status and seconds. It uses a bare connection, as the SDK would queue most of a flood."""
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS // 2}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\n\r\n".encode() + body)
    response = await reader.read()
    writer.close()
    return int(response.split()[1]), time.perf_counter() - start


async def wave(server: ServerProcess, prompts: list[str]) -> None:
    answers = asyncio.gather(*(status_of(server.port, prompt) for prompt in prompts))
    peak = 0
    while not answers.done():
        peak = max(peak, server.process.memory_info().rss)
        await asyncio.sleep(0.1)
    statuses = Counter(status for status, _ in answers.result())
    slowest = max(seconds for status, seconds in answers.result() if status == 503)
    print(f"statuses {dict(statuses)}, the slowest 503 in {slowest:.2f} s, a peak of {peak / GB:.2f} GB")
    assert statuses.keys() == {200, 503}


def overload(server: ServerProcess, prompts: Iterator[str]) -> None:
    server.send_signal(signal.SIGCONT)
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
        command = [megaplato, "serve", str(model), "--device=cpu"]
        ours = running.enter_context(started(command, exported, Path(scratch, "ours.log")))
        peers: dict[str, ServerProcess] = {}
        # Without instructions for it, bf16 is many times slower.
        for dtype, batches in product(["float32", "bfloat16"] if has_bf16_matmul() else ["float32"], [False, True]):
            options = [f"--dtype={dtype}", *([BATCHING] if batches else [])]
            command = [str(BIN / "transformers"), "serve", str(exported), "--device=cpu", *options]
            peer = started([*command, *(PEERS_CACHE if batches else [])], exported, Path(scratch, f"{len(peers)}.log"))
            peers[" ".join(["transformers serve", *options])] = running.enter_context(peer)
        compare(ours, peers, 1, prompts)
        # Without continuous batching it answers one request at a time, however many wait.
        compare(ours, {name: peer for name, peer in peers.items() if BATCHING in name}, 16, prompts)
        overload(ours, prompts)


if __name__ == "__main__":
    main()
