from django.apps import AppConfig


class GlasspoolConfig(AppConfig):
    name = "glasspool.django"
    label = "glasspool"
