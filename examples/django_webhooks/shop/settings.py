import os

from glasspool import Backoff

INSTALLED_APPS = ["glasspool.django", "shop"]
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.urls"
SECRET_KEY = os.environ.get("SECRET_KEY", "this example signs nothing")

# The customers' webhooks, the partner, the search index and the monitor are all under this URL.
SERVICES_URL = os.environ.get("SERVICES_URL", "http://127.0.0.1:9000")
EMAIL_BACKEND = "django.core.mail.backends.filebased.EmailBackend"
EMAIL_FILE_PATH = os.environ.get("MAIL_FOLDER", "mail")

# PostgreSQL's own variables, such as PGHOST and PGUSER, say where it is.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "shop"),
        "CONN_MAX_AGE": 600,
        "CONN_HEALTH_CHECKS": True,
    }
}

TASKS = {
    "default": {
        "BACKEND": "glasspool.django.Backend",
        "DATABASE": "default",
        "OPTIONS": {
            "max_workers": 4,
            "retries": 100,
            "backoff": Backoff(0.5, cap=5),
            "attempt_timeout": 10,
            "shutdown_timeout": 0.3,  # A recycled worker leaves its slow jobs to the others.
        },
    }
}
