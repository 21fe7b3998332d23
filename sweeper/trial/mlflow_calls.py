"""Records the metrics that a run gives to MLflow, and lets each call go on to wherever the user sends it.

The fluent functions, `MlflowClient` and autologging all end in this one client.
"""

import functools
import inspect
import json
import os
import time
from contextlib import suppress
from typing import Any


def patch(module: Any) -> None:
    client = getattr(module, "TrackingServiceClient", None)
    for name, describe in (("log_metric", _one), ("log_batch", _batch), ("create_run", _created)):
        if hasattr(client, name):
            setattr(client, name, _recording(getattr(client, name), describe))


def _recording(method: Any, describe: Any) -> Any:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def recording(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        with suppress(Exception):  # it would be raised in the user's own call
            line = describe(signature.bind(*args, **kwargs).arguments, result)
            if line and os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0":
                with open(os.path.join(os.environ["SWEEPER_ATTEMPT_DIR"], "mlflow_calls.jsonl"), "a") as log:
                    log.write(json.dumps(line) + "\n")
        return result

    return recording


def _one(call: dict[str, Any], result: Any) -> dict[str, Any]:
    metric = _metric(call["key"], call["value"], call.get("step"), call.get("timestamp"))
    return {"run": call["run_id"], "metrics": [metric]}


def _batch(call: dict[str, Any], result: Any) -> dict[str, Any] | None:
    metrics = [_metric(one.key, one.value, one.step, one.timestamp) for one in call.get("metrics", ())]
    return {"run": call["run_id"], "metrics": metrics} if metrics else None


def _created(call: dict[str, Any], run: Any) -> dict[str, Any] | None:
    parent = (call.get("tags") or {}).get("mlflow.parentRunId")
    return {"run": run.info.run_id, "parent": parent} if parent else None


def _metric(name: Any, value: Any, step: Any, milliseconds: Any) -> list[Any]:
    number = value.item() if hasattr(value, "item") else value
    return [str(name), float(number), int(step or 0), int(milliseconds or time.time() * 1000)]
