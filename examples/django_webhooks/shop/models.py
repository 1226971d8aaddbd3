from django.db import models


class Order(models.Model):
    number = models.PositiveIntegerField(primary_key=True)
    notified = models.BooleanField(default=False)
