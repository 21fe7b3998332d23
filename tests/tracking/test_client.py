"""The inner parts of the W&B client that sweeper relies on. A failure here names what a new version moved."""

import inspect
import re

import pytest
import wandb
from wandb.sdk.internal.internal_api import Api
from wandb.sdk.lib.service.service_connection import ServiceConnection
from wandb.sdk.wandb_config import Config
from wandb.sdk.wandb_run import Run, RunStatusChecker
from wandb.sdk.wandb_summary import Summary

from sweeper.tracking import open_run, server
from sweeper.trial.wandb_run import AttemptRun


def test_every_setting_is_one_that_the_client_has():
    assert (open_run._QUIET | open_run._FEW_RETRIES).keys() <= wandb.Settings.model_fields.keys()
    assert "settings.stop_fn" in inspect.getsource(RunStatusChecker)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(server._RUN, Api.run_resume_status), (server._MAKE_RUN, Api.upsert_run)],
    ids=["ask", "make"],
)
def test_our_requests_use_only_the_clients_own_fields(ours, theirs):
    assert set(re.findall(r"\w+", ours)) <= set(re.findall(r"\w+", inspect.getsource(theirs)))


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (ServiceConnection.inform_finish, "run_id"),
        (wandb.Table.bind_to_run, ""),
        (Run.__init__, "settings config sweep_config"),
        (Run._log, "data step commit"),
        (Run._prepare_artifact, "artifact_or_path name type aliases"),
        (Run._serialize_custom_charts, "data"),
        (Config._update, "d allow_val_change ignore_locked"),
        (Config.merge_locked, "d user _allow_val_change"),
        (Summary._set_update_callback, "update_callback"),
    ],
)
def test_inner_functions_take_what_we_give(function, parameters):
    wanted = ["self", *parameters.split()]
    assert list(inspect.signature(function).parameters)[: len(wanted)] == wanted


@pytest.mark.parametrize("name", ["_log", "_finish", "_config_callback", "_is_finished", "_attach_id"])
def test_the_client_still_uses_what_a_scripts_run_replaces(name):
    assert name in inspect.getsource(AttemptRun)
    assert re.search(rf"self\.{name}\b", inspect.getsource(inspect.getmodule(Run)))
