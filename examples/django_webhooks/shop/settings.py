import os
from pathlib import Path

from glasspool import Backoff

DATA = Path(os.environ.get("SHOP_DATA", Path(__file__).parents[1]))
WEBHOOK_URL = os.environ.get("WEBHOOK_URL", "http://127.0.0.1:9000/")

INSTALLED_APPS = ["glasspool.django", "shop"]
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.urls"
SECRET_KEY = os.environ.get("SECRET_KEY", "this example signs nothing")

TASKS = {
    "default": {
        "BACKEND": "glasspool.django.Backend",
        "OPTIONS": {
            "max_workers": 8,
            "store": DATA / "jobs.db",
            "retries": 100,
            "backoff": Backoff(0.5, cap=10),
            "attempt_timeout": 10,
            "shutdown_timeout": 0.3,  # A recycled worker leaves its slow jobs to the others.
        },
    }
}

# PostgreSQL's own variables, such as PGHOST and PGUSER, say where it is. Without them it is SQLite.
if "PGDATABASE" in os.environ:
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA / "shop.db"}
DATABASES = {"default": {**database, "CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}}
