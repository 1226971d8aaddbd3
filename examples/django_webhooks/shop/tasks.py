import json
from datetime import timedelta
from urllib.request import Request, urlopen

from django.conf import settings
from django.core.mail import send_mail
from django.db.models import Sum
from django.utils import timezone

from glasspool.django import task
from shop.models import Order


def post(path, **body):
    """A task may run twice after a crash, so each body has what a service can know a repeat by."""
    headers = {"Content-Type": "application/json"}
    request = Request(f"{settings.SERVICES_URL}/{path}", json.dumps(body).encode(), headers)
    urlopen(request, timeout=5).close()


@task
def send_receipt(customer, number):
    send_mail(f"Receipt {number}", "Thank you.", "shop@example.com", [f"{customer}@example.com"])


@task
def remind(number):
    for order in Order.objects.filter(number=number, status="unpaid"):
        to = [f"{order.customer}@example.com"]
        send_mail(f"Reminder {number}", "Please pay.", "shop@example.com", to)


@task(key=lambda customer, **_: customer, fifo=True)
def call_webhook(customer, number):
    """A customer hears of orders in order, through retries too, and holds up no other customer."""
    post("webhook", customer=customer, order=number)


@task(rate_limit="20/s")
def tell_partner(number):
    """The partner's quota holds for all hosts together."""
    post("partner", order=number)


@task(unique=lambda product: product, delay=2)
def reindex(product):
    """Any number of orders that come while this waits lead to one call."""
    sold = Order.objects.filter(product=product).aggregate(sold=Sum("quantity"))["sold"]
    post("index", product=product, sold=sold)


@task(schedule=1, retries=0, takes_context=True)
def sweep(context):
    """Expire the orders that were never paid, and tell the monitor that this has run."""
    old = Order.objects.filter(status="unpaid", placed__lt=timezone.now() - timedelta(days=7))
    old.update(status="expired")
    post("monitor", id=context.task_result.id, at=context.task_result.enqueued_at.timestamp())
