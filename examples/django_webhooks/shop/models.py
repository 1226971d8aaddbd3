from django.db import models


class Order(models.Model):
    number = models.PositiveIntegerField(primary_key=True)
    customer = models.TextField()
    product = models.TextField()
    quantity = models.PositiveIntegerField()
    placed = models.DateTimeField(auto_now_add=True)
    status = models.TextField(default="unpaid")  # It becomes "paid" or "expired".
    reminder = models.TextField()  # This is the id of a task.
