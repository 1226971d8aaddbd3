"""Django 6 needs Python 3.12, so on an older one these tests are not collected."""

import sys

if sys.version_info < (3, 12):
    collect_ignore_glob = ["*.py"]
else:
    import django
    from django.conf import settings

    # This pool is made while the tests are collected, so no other suite may see it.
    unseen = {"attach": False, "registry": None}
    settings.configure(
        INSTALLED_APPS=["glasspool.django"],
        TASKS={"default": {"BACKEND": "glasspool.django.Backend", "OPTIONS": unseen}},
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    )
    django.setup()
