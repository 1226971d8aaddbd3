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
        "could not connect with host=db user=app password={} dbname=shop",
        "host=db sslpassword = {} port=5432",
        "host=db password='{}' port=5432",
        "OSError('host=db password={}')",
        "postgresql://db/shop?user=app&password={}&sslmode=require",
        "postgresql:///shop?password={}",
        'invalid percent-encoded token: "{}"',
        "PGPASSWORD={} psql",
        "AWS_SECRET_ACCESS_KEY={}",
        "ALTER ROLE app PASSWORD '{}' VALID UNTIL 'infinity'",
        "Command '['mysql', '--password', '{}', 'shop']' returned non-zero exit status 1",
        "deploy --token {} --force",
        "Invalid leading whitespace in header value: 'Bearer {}\\n'",
        "Illegal header value b'bearer {}'",
        "Authorization: {}\nHost: example.com",
        "{{'Authorization': '{}', 'Accept': '*/*'}}",
        "[('Cookie', '{}'), ('Host', 'a')]",
        "X-Api-Key: {} was refused",
        '{{"user": "ada", "password": "{}", "age": 3}}',
        '"{{\\"client_secret\\":\\"{}\\"}}"',
        "Settings(api_key='{}', retries=3)",
    ],
)
def test_only_the_secret_is_masked(shape):
    assert mask(shape.format(SECRET)) == mask(shape.format("***")) == shape.format("***")


@pytest.mark.parametrize(
    "password", ["a@b", "a:b", "a/b+c==", "a#b?c", "it's", "12345", "x" * 3000]
)
def test_an_odd_password_is_masked_whole(password):
    assert mask(f"amqp://ada:{password}@host/vhost") == "amqp://ada:***@host/vhost"


@pytest.mark.parametrize(
    "password", ["a&b#c", "*a", "a;b,c)d", "'a b'", r"'it\'s so'", "'it''s so'", '"a b"', "{a b;c}"]
)
def test_an_odd_password_of_a_keyword_dsn_is_masked_whole(password):
    masked = mask(f"user=app password={password} port=1")
    assert masked.replace("'", "").replace('"', "") == "user=app password=*** port=1"


@pytest.mark.parametrize(
    ("start", "rest"),
    [
        ("Basic ", "YWRhOnMzY3IzdA=="),
        ("Token ", "9944b09199c62bcf"),
        ("eyJ", "hbGciOiJIUzI1NiJ9.e30.c2ln"),
        ("sk-", "made-up-" * 4),
    ],
)
def test_a_token_is_known_by_its_looks(start, rest):
    assert mask(f"refused '{start}{rest}' again") == f"refused '{start}***' again"


def test_a_token_in_the_place_of_a_user_is_masked():
    assert mask(f"https://{SECRET * 5}@example.com/repo") == "https://***@example.com/repo"


@pytest.mark.parametrize(
    "text",
    [
        *("ada@example.com", "to: ada@example.com", "mailto:ada@example.com"),
        *('{"to":"ada@example.com"}', "ssh://git@example.com:22/repo", "app:1.2@sha256:ab12"),
        *("http://example.com:8080/@ada", "http://[::1]:80/a@b", "sorted(rows, key=len)"),
        *("/search?keyword=tea&author=ada&max_tokens=5", 'get(f"{url}?key={key}")'),
        *('password authentication failed for user "app"', "KeyError: 'password'"),
        *("Bearer token is missing", 'Bearer realm="api"', "Basic Authentication failed"),
        *("invalid token: expired", "max_tokens=5", "if token==other:", "password=None"),
        *("token = fetch()", "task-0123456789abcdefghijklmn", "no password supplied"),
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
    "unit",
    [
        *("://", "://a:", "a:", "a:@ ", "'a:", "?a", "?key", "@", "://a:b/", "pwd=", "pwd={"),
        *("pwd='", "pwd=)", ")", "token:", "pwd='\\", "Basic ", "Basic aaaaaaaaaaaaa", "-eyJ"),
    ],
)
def test_a_megabyte_of_near_misses_does_not_hang(unit):
    assert len(redact(unit * (1_000_000 // len(unit)) + " @=?")) <= 500


def test_every_part_of_a_traceback_is_masked():
    url = f"https://ada:{SECRET}@example.com"
    error = AttributeError(url)
    error.__cause__ = cause = ValueError(url)
    cause.add_note(url)
    cause.__context__ = ExceptionGroup(url, [OSError(url)])
    assert format_traceback(error).count("https://ada:***@example.com") == 5
