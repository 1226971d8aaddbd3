"""A careful asyncio program for the batch guide's job, with tenacity and aiolimiter.

It is told what glasspool must find out: a concurrency that is enough for the quota. Its retries
outlast the outage, obey `Retry-After`, and leave a 400 alone.
"""

import asyncio

import openai
import tenacity
from aiolimiter import AsyncLimiter

TRANSIENT = (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError)
_backoff = tenacity.wait_random_exponential(multiplier=0.5, max=8)


def _wait(state):
    response = getattr(state.outcome.exception(), "response", None)
    return max(_backoff(state), float(response.headers.get("retry-after", 0)) if response else 0)


async def run_batch(url, rows, requests_a_second, tokens_a_second, tokens, timeout, at_once=256):
    """Each row's answer or error, in order."""
    # A bucket of a whole second would let twice the quota through in the first one.
    requests = AsyncLimiter(requests_a_second / 20, 1 / 20)
    quota = AsyncLimiter(tokens_a_second / 20, 1 / 20)
    places = asyncio.Semaphore(at_once)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(TRANSIENT),
        wait=_wait,
        stop=tenacity.stop_after_delay(600),
        reraise=True,
    )
    async def ask(text):
        await quota.acquire(tokens(text))
        await requests.acquire()
        messages = [{"role": "user", "content": text}]
        reply = await client.chat.completions.create(model="m", messages=messages, timeout=timeout)
        return reply.choices[0].message.content

    async def summarise(text):
        async with places:  # A row keeps its place while it backs off, which spares the service.
            return await ask(text)

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        return await asyncio.gather(*map(summarise, rows), return_exceptions=True)
