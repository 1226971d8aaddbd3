wsgi_app = "shop.wsgi"
workers = 2
preload_app = True  # A new worker is a fork, so it answers at once.
max_requests = 200
max_requests_jitter = 100


def post_worker_init(worker):
    from glasspool.django import start

    start()
