"""Django wants tasks at the level of a module."""

import asyncio
import queue
import threading
from contextvars import ContextVar

from asgiref.sync import sync_to_async
from django.tasks import task
from django.utils import timezone, translation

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


note = ContextVar("note", default=None)


def surroundings():
    found = [translation.get_language(), timezone.get_current_timezone_name(), note.get()]
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    note.set("left behind")
    return found


@task
def untidy():
    return surroundings()


@task
async def auntidy():
    return surroundings()


@task
async def where():
    """Its loop, its job, and the thread of its sync calls."""
    thread = await sync_to_async(threading.get_ident)()
    return id(asyncio.get_running_loop()), current_job().task, thread


@task
async def ahang():
    await asyncio.sleep(3600)


def reindex(product, version):
    return version
