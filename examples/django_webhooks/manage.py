"""A Django shop whose tasks live in its own PostgreSQL database, with no broker or worker process.

export PGDATABASE=shop SERVICES_URL=http://127.0.0.1:9000
python manage.py migrate
gunicorn
curl -X PUT http://127.0.0.1:8000/orders/7 -d '{"customer": "ann", "product": "tea", "quantity": 1}'

`python manage.py test` runs its tests, and `python bad_day.py` tries to make it lose a task.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
