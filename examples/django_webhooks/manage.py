"""A Django shop that sends a webhook for each order, with no broker and no worker process.

python manage.py migrate --run-syncdb
WEBHOOK_URL=http://127.0.0.1:9000/ gunicorn
curl -X PUT http://127.0.0.1:8000/orders/7

`python manage.py test` runs its tests, and `python bad_day.py` tries to make it lose a webhook.
"""

import os

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
execute_from_command_line()
