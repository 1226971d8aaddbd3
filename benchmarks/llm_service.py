"""An OpenAI-style service on the loopback address, in a process of its own, having a bad day.

    with llm_service(Day(outage=(5, 8))) as service:
        OpenAI(base_url=service.url, api_key="none", max_retries=0)
        ...
        service.counts()  # {"200": 5000, "429": 3, "hung": 25, "most_for_a_bad_row": 1, ...}

It serves `/v1/chat/completions` and `/v1/embeddings`. A text that holds "BAD" gets a 400.
"""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter, deque
from contextlib import contextmanager
from typing import NamedTuple
from urllib.request import urlopen


class Day(NamedTuple):
    """How the service behaves. Times are in seconds from its first call."""

    requests_a_second: int = 100
    tokens_a_second: int = 6000
    latency: tuple[float, float] = (0.1, 5)  # Its logarithm is spread evenly between these.
    outage: tuple[float, float] = (20, 30)  # It answers 503 from the one time to the other.
    hangs: float = 0.005  # the share of texts whose first call never gets an answer


def tokens(text):
    return len(text) // 4 + 1


def reviews(count, bad=12):
    """Distinct rows, of which `bad` are spread evenly and get a 400."""
    marked = {count * (2 * n + 1) // (2 * bad) for n in range(bad)}
    return [f"{'BAD' * (n in marked)} review {n}: {'and so on ' * (n % 40)}" for n in range(count)]


class Service(NamedTuple):
    url: str

    def counts(self):
        """The calls so far by status or as "hung", and the most 400s that one text has had."""
        with urlopen(f"{self.url}/counts", timeout=30) as reply:
            return Counter(json.load(reply))


@contextmanager
def llm_service(day):
    command = [sys.executable, __file__, json.dumps(day)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Service(f"http://127.0.0.1:{int(process.stdout.readline())}/v1")
        finally:
            process.kill()


class Server:
    def __init__(self, day):
        self.day, self.began = day, None
        self.counts, self.rejected, self.hung, self.recent = Counter(), Counter(), set(), deque()

    def admit(self, texts):
        """The status that a call gets."""
        day, now, cost = self.day, time.monotonic(), sum(map(tokens, texts))
        self.began = self.began or now
        if day.outage[0] <= now - self.began < day.outage[1]:
            return 503
        while self.recent and self.recent[0][0] < now - 1:
            self.recent.popleft()
        spent = sum(each for _, each in self.recent)
        if len(self.recent) >= day.requests_a_second or spent + cost > day.tokens_a_second:
            return 429
        self.recent.append((now, cost))
        bad = [text for text in texts if "BAD" in text]
        self.rejected.update(bad)
        return 400 if bad else 200

    async def call(self, request):
        body = await request.json()
        texts = body["input"] if "input" in body else body["messages"][-1]["content"]
        texts = [texts] if isinstance(texts, str) else texts
        status, dice = self.admit(texts), random.Random(texts[0])
        if dice.random() < self.day.hangs and status == 200 and texts[0] not in self.hung:
            self.hung.add(texts[0])
            self.counts["hung"] += 1
            await asyncio.Event().wait()
        self.counts[str(status)] += 1
        if status != 200:
            await asyncio.sleep(0.01)
            headers = {"Retry-After": "1"} if status == 429 else {}
            return self.reply({"error": {"message": f"status {status}"}}, status, headers)
        low, high = self.day.latency
        await asyncio.sleep(low * (high / low) ** dice.random())
        used = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(tokens, texts)))
        if "input" in body:
            data = [
                {"object": "embedding", "index": index, "embedding": [len(text) / 1, 0.5]}
                for index, text in enumerate(texts)
            ]
            return self.reply({"object": "list", "data": data, "model": "m", "usage": used})
        message = {"role": "assistant", "content": texts[0].upper()}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        fixed = {"id": "1", "object": "chat.completion", "created": 0, "model": "m"}
        return self.reply({**fixed, "choices": choices, "usage": {**used, "completion_tokens": 0}})

    async def report(self, request):
        most = max(self.rejected.values(), default=0)
        return self.reply({**self.counts, "most_for_a_bad_row": most})

    def reply(self, body, status=200, headers=None):
        from aiohttp import web

        return web.json_response(body, status=status, headers=headers)

    async def serve(self):
        """Print the port, and serve until the parent closes standard input or dies."""
        from aiohttp import web

        app = web.Application()
        app.router.add_post("/v1/chat/completions", self.call)
        app.router.add_post("/v1/embeddings", self.call)
        app.router.add_get("/v1/counts", self.report)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener, backlog=2048).start()
        print(listener.getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(Server(Day(*json.loads(sys.argv[1]))).serve())
