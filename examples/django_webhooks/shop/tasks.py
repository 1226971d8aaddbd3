import json
from urllib.request import Request, urlopen

from django.conf import settings
from django.tasks import task

from shop.models import Order


@task
def notify(number):
    """It may run twice after a crash, so the receiver gets a key to know a repeat by."""
    order = Order.objects.get(number=number)
    headers = {"Content-Type": "application/json", "Idempotency-Key": f"order-{number}"}
    body = json.dumps({"order": order.number}).encode()
    urlopen(Request(settings.WEBHOOK_URL, body, headers), timeout=5).close()
    order.notified = True
    order.save()
