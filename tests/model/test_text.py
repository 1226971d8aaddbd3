"""Secrets are masked where text is made, and nothing else is touched."""

import pytest

from glasspool.model.text import clean, describe, format_traceback, mask, redact

SECRET = "s3" + "cr3t"


@pytest.mark.parametrize(
    "shape",
    [
        "503 for url: https://feed:{}@example.com/export",
        "redis://:{}@cache:6379/0",
        "postgresql+psycopg://ada@corp:{}@[::1]:5432/db",
        "feed:{}@example.com:8080",
        "('feed:{}@example.com', 7)",
        "host=feed:{}@example.com is down",
        "nonnumeric port: '{}@example.com'",
        "invalid literal for int() with base 10: '{}@example.com'",
        "/v1/items?page=2&api_key={}&sort=name",
        "https://example.com/a?X-Amz-Signature={}#top",
        "url='https://example.com/?user[password]={}'",
        "GET /?access_token={} failed",
        "Server=db;UID=ada;PWD={}",
    ],
)
def test_only_the_secret_is_masked(shape):
    assert mask(shape.format(SECRET)) == mask(shape.format("***")) == shape.format("***")


@pytest.mark.parametrize(
    "password", ["a@b", "a:b", "a/b+c==", "a#b?c", "it's", "12345", "x" * 3000]
)
def test_an_odd_password_is_masked_whole(password):
    assert mask(f"amqp://ada:{password}@host/vhost") == "amqp://ada:***@host/vhost"


def test_a_token_in_the_place_of_a_user_is_masked():
    assert mask(f"https://{SECRET * 5}@example.com/repo") == "https://***@example.com/repo"


@pytest.mark.parametrize(
    "text",
    [
        *("ada@example.com", "to: ada@example.com", "mailto:ada@example.com"),
        *('{"to":"ada@example.com"}', "ssh://git@example.com:22/repo", "app:1.2@sha256:ab12"),
        *("http://example.com:8080/@ada", "http://[::1]:80/a@b", "sorted(rows, key=len)"),
        *("/search?keyword=tea&author=ada&max_tokens=5", 'get(f"{url}?key={key}")'),
    ],
)
def test_other_text_is_left_alone(text):
    assert mask(text) == text


def test_a_name_is_never_masked():
    assert clean("mail:send@eu?key=id") == "mail:send@eu?key=id"


def test_a_secret_is_masked_before_it_could_be_cut_in_two():
    for padding in range(220, 260):
        text = f"{'x' * padding} http://ada:{SECRET}@host {'y' * 600}"
        assert SECRET[:2] not in redact(text) + describe(ValueError(text))


@pytest.mark.parametrize(
    "unit", ["://", "://a:", "a:", "a:@ ", "'a:", "?a", "?key", "@", "://a:b/"]
)
def test_a_megabyte_of_near_misses_does_not_hang(unit):
    assert len(redact(unit * (1_000_000 // len(unit)) + " @=?")) == 500


def test_every_part_of_a_traceback_is_masked():
    url = f"https://ada:{SECRET}@example.com"
    error = AttributeError(url)
    error.__cause__ = cause = ValueError(url)
    cause.add_note(url)
    cause.__context__ = ExceptionGroup(url, [OSError(url)])
    assert format_traceback(error).count("https://ada:***@example.com") == 5
