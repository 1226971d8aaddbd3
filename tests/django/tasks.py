"""Django wants tasks at the level of a module."""

import queue

from django.tasks import task

from glasspool import current_job

#: What the tasks have seen, and what a blocked one waits for.
seen, go = queue.SimpleQueue(), queue.SimpleQueue()


@task
def echo(*args, **kwargs):
    seen.put(args)
    return args, kwargs


@task
async def aecho(value):
    return value


@task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise ConnectionError(f"attempt {context.attempt}")
    return context.task_result.id


@task
def not_json():
    return {1, 2}


@task
def stuck(then):
    go.get(timeout=20)
    return 1 / then


@task
def hang():
    current_job().sleep(3600)
