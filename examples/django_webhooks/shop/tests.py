# ruff: noqa: PT009, PT027
from unittest import mock

from django.test import TestCase

from glasspool.testing import inline
from shop.models import Order


class WebhookTests(TestCase):
    def setUp(self):
        self.urlopen = self.enterContext(mock.patch("shop.tasks.urlopen"))

    def place(self, number):
        with self.captureOnCommitCallbacks(execute=True):
            self.assertEqual(self.client.put(f"/orders/{number}").status_code, 202)

    def test_an_order_enqueues_one_webhook(self):
        with inline(run=False) as jobs:
            self.place(7)
        self.assertEqual([(job.task, job.args) for job in jobs], [("shop.tasks.notify", (7,))])

    def test_a_webhook_is_retried_until_it_arrives(self):
        self.urlopen.side_effect = [ConnectionError] * 30 + [mock.Mock()]
        with inline():
            self.place(7)
        self.assertTrue(Order.objects.get(number=7).notified)

    def test_a_webhook_that_never_arrives_leaves_its_order_unmarked(self):
        self.urlopen.side_effect = ConnectionError
        with self.assertLogs(level="ERROR"), self.assertRaises(ConnectionError), inline():
            self.place(7)
        self.assertFalse(Order.objects.get(number=7).notified)
