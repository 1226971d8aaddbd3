# ruff: noqa: PT009
from unittest import mock

from django.core import mail
from django.tasks import TaskResultStatus, default_task_backend
from django.test import TestCase, TransactionTestCase

from glasspool.testing import inline
from shop import tasks
from shop.models import Order


def place(client, number, quantity=1):
    order = {"customer": "ann", "product": "tea", "quantity": quantity}
    return client.put(f"/orders/{number}", order, "application/json").status_code


class TaskTests(TestCase):
    """Under `inline()` each task runs at once, in the test's transaction."""

    def setUp(self):
        self.post = self.enterContext(mock.patch("shop.tasks.post"))

    def test_an_order_sends_a_receipt_and_updates_the_index(self):
        with inline():
            self.assertEqual(place(self.client, 7, quantity=3), 202)
        self.assertEqual(mail.outbox[0].subject, "Receipt 7")
        self.post.assert_any_call("index", product="tea", sold=3)

    def test_a_webhook_is_retried_until_it_arrives(self):
        self.post.side_effect = [ConnectionError] * 30 + [None]
        with inline():
            result = tasks.call_webhook.enqueue("ann", number=7)
        self.assertEqual((result.status, result.attempts), (TaskResultStatus.SUCCESSFUL, 31))


class QueueTests(TransactionTestCase):
    """Without `inline()` the tasks wait in the test database."""

    def waiting(self, task):
        return [job.id for job in default_task_backend.pool.jobs(task=task.module_path)]

    def test_an_order_that_is_refused_leaves_no_task(self):
        with self.assertLogs("django.request"):
            self.assertEqual(place(self.client, 7, quantity=99), 400)
        self.assertEqual(list(default_task_backend.pool.jobs()), [])

    def test_ten_orders_lead_to_one_reindex(self):
        for number in range(10):
            place(self.client, number)
        self.assertEqual(len(self.waiting(tasks.send_receipt)), 10)
        self.assertEqual(len(self.waiting(tasks.reindex)), 1)

    def test_a_payment_cancels_the_reminder(self):
        place(self.client, 7)
        self.assertEqual(self.waiting(tasks.remind), [Order.objects.get().reminder])
        self.client.put("/orders/7/payment")
        self.assertEqual(self.waiting(tasks.remind), [])
