"""Arguments: the broker's URL, and the queue to send to."""
import gzip
import sys

import celery
import kombu
import pika

url, queue = sys.argv[1:]

with celery.Celery(broker=url, broker_transport_options={"confirm_publish": True}) as app:
    options = {"queue": kombu.Queue(queue, no_declare=True), "declare": [], "exchange": "", "routing_key": queue}
    for _ in range(2):
        app.send_task("Test.Event", kwargs={"key": "celery"}, task_id="task-1", **options)
    app.send_task("Test.Event", args=[{"key": "celery compressed"}], compression="gzip", **options)

with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    channel.basic_publish("", queue, gzip.compress(b'{"key": "pika"}'), pika.BasicProperties(content_encoding="gzip"))
