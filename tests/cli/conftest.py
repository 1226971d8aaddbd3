from tests.attach.harness import gate, home, make_pool, program  # noqa: F401
