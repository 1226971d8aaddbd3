import json
from datetime import timedelta

from django.core.exceptions import BadRequest
from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.tasks import default_task_backend
from django.urls import path
from django.utils import timezone
from django.views.decorators.http import require_http_methods

from shop import tasks
from shop.models import Order

MOST_IN_STOCK = 10


@require_http_methods(["PUT"])
@transaction.atomic
def place_order(request, number):
    """The order and its tasks commit together or not at all. A client may repeat the request."""
    asked = json.loads(request.body)
    fields = {name: asked[name] for name in ("customer", "product", "quantity")}
    order, is_new = Order.objects.get_or_create(number=number, defaults=fields)
    if is_new:
        tasks.send_receipt.enqueue(order.customer, number)
        tasks.call_webhook.enqueue(order.customer, number=number)
        tasks.tell_partner.enqueue(number)
        tasks.reindex.enqueue(order.product)
        tomorrow = timezone.now() + timedelta(days=1)
        order.reminder = tasks.remind.using(run_after=tomorrow).enqueue(number).id
        order.save()
    if order.quantity > MOST_IN_STOCK:
        raise BadRequest("out of stock")
    return JsonResponse({"order": number}, status=202)


@require_http_methods(["PUT"])
def pay(request, number):
    order = get_object_or_404(Order, number=number)
    order.status = "paid"
    order.save()
    default_task_backend.pool.cancel(order.reminder)
    return JsonResponse({"order": number}, status=202)


urlpatterns = [path("orders/<int:number>", place_order), path("orders/<int:number>/payment", pay)]
