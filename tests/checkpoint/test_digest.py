"""What counts as a change to a function, and what does not."""

import sys
from types import ModuleType

import pytest

from glasspool.durable.checkpoint.digest import digest_of
from tests.support import run_python

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, operator, os, re, string, threading
import numpy, openai, pandas, pydantic, sqlalchemy as sql, sqlalchemy.orm as orm
"""

#: In each, the digest must follow the `§`, and must stay as it is when `f` has run.
CHANGES = {
    "a number in the code": "def f(x): return x + §",
    "a lambda inside": "def f(x): return [(lambda: §)() for _ in 'a']",
    "a default": "def f(x, n=§): return n",
    "a keyword default": "def f(x, *, n=§): return n",
    "a constant": "PROMPT = 'a§'\ndef f(x): return PROMPT.format(x)",
    "a list": "LABELS = ['a', §]\ndef f(x): return str(LABELS)",
    "a table": "T = {1: {'a': §}}\ndef f(x): return T[x]",
    "a key read with get": "C = {'n': §}\ndef f(x): return C.get('n')",
    "a helper's helper": "def h(): return §\ndef g(): return h()\ndef f(x): return g()",
    "helpers in a table": "T = {1: lambda: §}\ndef f(x): return T[x]()",
    "recursion": "def f(x): return x and f(x - 1) + §",
    "a closure": "f = (lambda n: lambda x: n)(§)",
    "a partial": "f = functools.partial(lambda n, x: n, [§])",
    "a partial's rest": "f = functools.partial(lambda x, **more: more, n=§)",
    "a library's partial": "f = functools.partial(round, ndigits=§)",
    "a cached helper": "g = functools.cache(lambda: §)\ndef f(x): return g()",
    "a library's decorator": "@numpy.errstate(all='ignore')\ndef f(x): return §",
    "a decorator": "def d(g): return lambda *a: g(*a)\n@d\ndef f(x): return §",
    "a coroutine": "N = §\nasync def g(): return N\ndef f(x): g().close()",
    "a pattern": "P = re.compile('§')\ndef f(x): return P.match('')",
    "a template": "T = string.Template('§')\ndef f(x): return T.substitute()",
    "a method of text": "g = 'a§'.format\ndef f(x): return g()",
    "an array": "W = numpy.zeros(5000); W[2500] = §\ndef f(x): return W.sum()",
    "a frame": "F = pandas.DataFrame({'a': [§]})\ndef f(x): return F.a[0]",
    "a frame's add": "F = pandas.Series([§])\ndef f(x): return F.add(x)",
    "a dict's keys": "K = {'§': 0}.keys()\ndef f(x): return list(K)",
    "an itemgetter": "g = operator.itemgetter(§)\ndef f(x): return g('abc')",
    "a docstring that it reads": "def f(x):\n 'Say §.'\n return f.__doc__",
    "a function's attribute": "def f(x):\n f.calls += 1\n return f.n\nf.calls, f.n = 0, §",
    "an option": "A = argparse.Namespace(n=§)\ndef f(x): return A.n",
    "the environment": "os.environ['GP_TEST'] = '§'\ndef f(x): return os.getenv('GP_TEST')",
    "an enum": "class E(enum.Enum): A = §\ndef f(x): return [e.value for e in E]",
    "a class's constant": "class C: n = §\ndef f(x): return C.n",
    "a class's method": "class C:\n def m(self): return §\ndef f(x): return C().m()",
    "a whole object": "@dataclasses.dataclass\nclass C: n: int\nc = C(§)\ndef f(x): return str(c)",
    "a getter": "class C:\n @property\n def p(s): return s.n\nc = C(); c.n = §\nf = lambda x: c.p",
    "a cached property": (
        "class C:\n @functools.cached_property\n def p(s): return §\nc = C()\nf = lambda x: c.p"
    ),
    "a schema": (
        "class M(pydantic.BaseModel): a: int = pydantic.Field(description='§')\n"
        "class N(pydantic.BaseModel): m: list[M] | None\ndef f(x): return N.model_json_schema()"
    ),
    "beside a global counter": "n = 0\ndef f(x):\n global n\n n += 1\n return §",
    "beside a nonlocal counter": (
        "def make(k, n=0):\n def f(x):\n  nonlocal n\n  n += k\n return f\nf = make(§)"
    ),
    "beside a counter in its dict": "C = {'n': 0, 'k': §}\ndef f(x):\n C['n'] += 1\n return str(C)",
    "beside a log": "log = []\ndef f(x):\n log.append(x)\n return len(log) + §",
    "beside a cache": "c = {}\ndef f(x):\n if x not in c: c[x] = §\n return c[x]",
    "beside a Counter": "c = collections.Counter()\ndef f(x):\n c['a'] += §\n return c['a']",
    "beside a helper's count": "n = [0]\ndef g(): n[0] += 1\ndef f(x): return n[0], g(), §",
    "beside a lock": "s = threading.Semaphore(9)\ndef f(x): return s.acquire(), §",
    "beside an object's state": (
        "class C:\n def __init__(s, k): s.k, s.n, s.log = k, 0, []\n"
        " def __call__(s, x):\n  s.n += 1\n  s.last = x\n  s.log.append(x)\n  return s.k\nf = C(§)"
    ),
    "a key that is no credential": "SORT_KEY = 'a§'\ndef f(x): return SORT_KEY",
    "a token that is no credential": "STOP_TOKEN = '<§>'\ndef f(x): return STOP_TOKEN",
    "a salt": "os.environ['GP_SECRET'] = '§'\ndef f(x): return os.environ['GP_SECRET']",
    "a prompt about passwords": "PROMPT = 'password=§'\ndef f(x): return PROMPT",
    "a database": "URL = 'postgresql://me:pw@127.0.0.1/db§'\ndef f(x): return URL",
    "a statement": "Q = sql.select(sql.column('a')).where(sql.column('a') > §)\nf = lambda x: Q",
    "beside a mapped class": (
        "class Base(orm.DeclarativeBase): pass\n"
        "class Row(Base): __tablename__, id = 'a', sql.Column(sql.Integer, primary_key=True)\n"
        "engine = sql.create_engine('sqlite://'); Base.metadata.create_all(engine)\n"
        "session = orm.sessionmaker(engine)\n"
        "def f(x):\n with session() as s: s.get(Row, §)\n engine.dispose()"
    ),
    "beside a client": (
        "c = openai.OpenAI(api_key=os.urandom(4).hex(), base_url='http://127.0.0.1:1')\n"
        "def f(x): return c.chat.completions, §"
    ),
}

#: In each, the digest must not follow the `§`.
NO_CHANGES = {
    "a comment": "def f(x):\n    # §\n    return x",
    "a docstring": "def f(x):\n    'Number §.'\n    return x",
    "another constant": "A, B = 1, §\ndef f(x): return A",
    "another option": "A = argparse.Namespace(n=1, workers=§)\ndef f(x): return A.n",
    "another column": "F = pandas.DataFrame({'a': [1], 'b': [§]})\nf = lambda x: (F.a, F['a'])",
    "another key": "C = {'a': 1, 'b': §}\ndef f(x): return C['a']",
    "another method": "class C:\n def m(s, x): return x\n def o(s): return §\nf = C().m",
    "a token": "os.environ['GP_TOKEN'] = '§' * 20\ndef f(x): return os.environ['GP_TOKEN']",
    "a key in a global": "API_KEY = '§'\ndef f(x): return f'Bearer {API_KEY}'",
    "a key known by its looks": "OPENAI_KEY = 'sk-§'\ndef f(x): return OPENAI_KEY",
    "a key in headers": "H = {'Authorization': '§', 'x-api-key': '§'}\ndef f(x): return H",
    "a key in settings": "C = {'api_key': '§'}\ndef f(x): return C['api_key'], dict(C)",
    "a key in an object": "class C:\n def m(s, x): return s.api_key\nC.api_key = '§'\nf = C().m",
    "a bound key": "f = functools.partial(lambda x, api_key: x and api_key, api_key='§')",
    "a password in a URL": "URL = 'postgresql://me:§@127.0.0.1/db'\ndef f(x): return URL",
    "an engine's password": (
        "engine = sql.create_engine('postgresql+psycopg2://me:§@127.0.0.1/db')\n"
        "def f(x): return engine.connect, engine.url"
    ),
}


@pytest.fixture
def load(monkeypatch):
    def load(source, number):
        monkeypatch.setitem(sys.modules, "program", module := ModuleType("program"))
        exec(PRELUDE + "\n" * number + source.replace("§", str(number)), vars(module))
        return module.f

    for name in ("GP_TEST", "GP_TOKEN", "GP_SECRET"):
        monkeypatch.setenv(name, "")
    return load


def digest(function):
    return digest_of(function, None)[0]


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen_and_a_run_is_not(case, load):
    before = digest(function := load(CHANGES[case], 1))
    function(1)
    assert digest(function) == before == digest(load(CHANGES[case], 1))
    assert digest(load(CHANGES[case], 2)) != before


@pytest.mark.parametrize("case", NO_CHANGES)
def test_what_decides_nothing_is_left_out(case, load):
    assert digest(load(NO_CHANGES[case], 1)) == digest(load(NO_CHANGES[case], 2))


@pytest.mark.parametrize(
    "body",
    [
        "import prompts\ndef f(x): return getattr(prompts, x)",
        "import prompts\ndef f(x): return prompts.ask",
        "def f(x):\n from prompts import ask\n ask()",
    ],
)
def test_the_programs_other_modules_count_and_every_process_agrees(body, tmp_path):
    (folder := tmp_path / "npm-packages").mkdir()  # This name must not make them libraries.

    def digest_in_a_process(text):
        source = f"def ask(x): return {text!r}, x in {{'a', 'b', 'c', 'd'}}, S\nS = set('abcdef')"
        (folder / "prompts.py").write_text(source)
        main = "from glasspool.durable.checkpoint.digest import *; print(digest_of(f, None)[0])"
        result = run_python(f"{body}\n{main}", cwd=folder)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert digest_in_a_process("old") == digest_in_a_process("old") != digest_in_a_process("newer")
