"""Stands in for mlflow/tracking/_tracking_service/client.py, with the signatures that MLflow 3.19 has there."""

import os
from collections import namedtuple
from types import SimpleNamespace

Metric = namedtuple("Metric", "key value timestamp step")


class TrackingServiceClient:
    def __init__(self):
        self.stored = []

    def create_run(self, experiment_id, start_time=None, tags=None, run_name=None):
        return SimpleNamespace(info=SimpleNamespace(run_id=os.urandom(16).hex()))

    def log_metric(self, run_id, key, value, timestamp=None, step=None, synchronous=True):
        self.stored.append(Metric(key, value, timestamp, step))

    def log_batch(self, run_id, metrics=(), params=(), tags=(), synchronous=True):
        self.stored += metrics
