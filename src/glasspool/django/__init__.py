"""A backend for `django.tasks`. See docs/django.md.

`backend` is what Django calls, `runner` holds each backend's pool and runs its attempts, and
`results` keeps what became of each job.
"""

from glasspool.django.backend import Backend, start

__all__ = ["Backend", "start"]
