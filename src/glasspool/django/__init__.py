"""A backend for `django.tasks`. See docs/django.md.

`backend` is what Django calls, and `definitions` knows the site's tasks. `runner` holds a backend's
pool, `attempts` surrounds each of its attempts, and `results` shows a job as Django's result.
`stores` chooses where the jobs are kept.
"""

from glasspool.django.backend import Backend, start
from glasspool.django.definitions import task

__all__ = ["Backend", "start", "task"]
