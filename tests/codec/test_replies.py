"""What the real openai, anthropic and boto3 clients return comes back equal."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import boto3
import openai
import pydantic
import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion, ParsedChatCompletion

from glasspool.durable.codec import CallCodec

ANSWER = {"role": "assistant", "content": '{"mood": "glad"}'}
REPLIES = {
    "/chat/completions": {
        "id": "c",
        "choices": [{"index": 0, "finish_reason": "stop", "message": ANSWER}],
        "a_newer_field": {"n": 1},
    },
    "/embeddings": {"data": [{"index": 0, "embedding": [0.5, 1.0]}]},
    "/v1/messages": {"id": "m", "content": [{"type": "text", "text": "hello"}], "usage": {}},
    "/": {"Table": {"TableName": "orders", "CreationDateTime": 1.7e9}},
}


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps(REPLIES[self.path]).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Request-Id", "req-1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Mood(pydantic.BaseModel):
    mood: str


def chat(url) -> ChatCompletion:
    with openai.OpenAI(base_url=url, api_key="none") as client:
        return client.chat.completions.create(model="m", messages=[])


def parse(url) -> ParsedChatCompletion[Mood]:
    with openai.OpenAI(base_url=url, api_key="none") as client:
        return client.chat.completions.parse(model="m", messages=[], response_format=Mood)


def embed(url):
    with openai.OpenAI(base_url=url, api_key="none") as client:
        return client.embeddings.create(model="m", input=["a"])


def message(url) -> Message:
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        return client.messages.create(model="m", max_tokens=5, messages=[])


def table(url):
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    client = boto3.client("dynamodb", endpoint_url=url, region_name="us-east-1", **keys)
    return client.describe_table(TableName="orders")


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize("ask", [chat, parse, embed, message, table])
def test_a_reply_comes_back_equal(ask, annotated, url, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    function, reply = ask if annotated else None, ask(url)
    back = CallCodec(function).decode_result(CallCodec(function).encode_result(reply))
    assert back == reply
    if ask is not table:
        assert back.to_dict(warnings=False) == reply.to_dict(warnings=False)
        assert back._request_id == reply._request_id
