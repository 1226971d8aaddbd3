from functools import partial

from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_http_methods

from shop.models import Order
from shop.tasks import notify


@require_http_methods(["PUT"])
@transaction.atomic
def place_order(request, number):
    """The reply follows both the commit and the enqueue. A client that gets none tries again."""
    Order.objects.get_or_create(number=number)
    transaction.on_commit(partial(notify.enqueue, number))
    return JsonResponse({"order": number}, status=202)


urlpatterns = [path("orders/<int:number>", place_order)]
