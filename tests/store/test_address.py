"""A store's address as people type it, or as it comes out of a file of settings."""

import pytest

from glasspool.durable.store import Store

URL = "postgresql://me:hunter2@db/shop"

MISTAKES = {
    f'"{URL}"': "in front of its URL",
    f"DATABASE_URL={URL}": "in front of its URL",
    f"jdbc:{URL}": "in front of its URL",
    f"\ufeff{URL}": "in front of its URL",
    "'jobs.db'": "quotes or spaces",
    "jobs.db\n": "quotes or spaces",
    "$DATABASE_URL": "not filled in",
    "host=db password=hunter2": "connection settings",
    "localhost:6379": "no scheme",
    "db.internal:5432/shop": "no scheme",
    "me:hunter2@db/shop": "no scheme",
    "mysql://me:hunter2@db/shop": "starts with postgresql://",
}


@pytest.mark.parametrize("address", MISTAKES)
def test_a_mistaken_url_is_refused_with_its_cause_and_without_its_password(address):
    with pytest.raises(ValueError, match=MISTAKES[address]) as caught:
        Store(address)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["jobs.db", "my jobs.db", "app@1.db", "10:30/jobs.db", "./db:5432"]
)
def test_an_unusual_path_is_a_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Store(name).open("mail").address == str(tmp_path / name)


@pytest.mark.parametrize("address", [f" {URL}\n", URL.replace("postgresql", "PostgreSQL+psycopg")])
def test_an_untidy_url_is_the_same_store(address):
    assert repr(Store(address)) == repr(Store(URL))
