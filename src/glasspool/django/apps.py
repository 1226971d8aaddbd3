from django.apps import AppConfig
from django.db.models.signals import post_migrate

from glasspool.django import stores


class GlasspoolConfig(AppConfig):
    name = "glasspool.django"
    label = "glasspool"

    def ready(self) -> None:
        stores.note_real_databases()
        post_migrate.connect(stores.make_tables, sender=self)
