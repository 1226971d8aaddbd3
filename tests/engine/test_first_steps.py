"""The first things that people type work, or say what does."""

from xml.etree import ElementTree

import pytest

from glasspool import Pool, RateLimit


def test_a_rate_may_be_written_as_in_a_command(make_pool):
    pool = make_pool(1, rate_limit="500/min")
    assert pool.stats().rate_limit == RateLimit(500, 60)
    pool.set_rate_limit("5 per 30s")
    assert pool.stats().rate_limit == RateLimit(5, 30)
    task = pool.task(abs, rate_limit=[RateLimit(9), "1/day"])
    task.call(1)
    task.push(2)
    assert [(hold.task, hold.reason) for hold in pool.stats().holds] == [("abs", "rate_limit")]


def test_a_rate_that_cannot_be_read_shows_some_that_can():
    with pytest.raises(ValueError, match="'fast' is not a rate: try 10/s, 500/min"):
        Pool(rate_limit="fast")


def test_timeout_and_map_point_to_the_right_names(make_pool):
    pool = make_pool(1)
    for make in (Pool, pool.task, pool.task(abs).options):
        with pytest.raises(TypeError, match="attempt_timeout limits each attempt"):
            make(timeout=5)
    with pytest.raises(AttributeError, match=r"task\.imap\(items\)"):
        pool.task(abs).map([1])


def test_a_notebook_shows_a_table_in_which_names_are_only_text(make_pool):
    pool = make_pool(2, name="<b>shop")
    pool.task(abs, name="<script>$x$ & y").call(1)
    pool.task(int).call(1)
    assert pool._repr_html_() == pool.stats()._repr_html_()
    caption, *rows = ElementTree.fromstring(pool._repr_html_())
    assert caption.text == "Pool <b>shop: running, max_workers 2"
    head, *body = [["".join(cell.itertext()) for cell in row] for row in rows]
    done = {row[0]: row[head.index("succeeded")] for row in body}
    assert done == {"<script>$x$ & y": "1", "int": "1", "all": "2"}
