"""Sets up what Hydra would before it calls a job's function, with the run's folder as the output directory."""

import json
import logging
import os
import sys
from collections.abc import Callable

from hydra import version
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from sweeper.model import map_text
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.literals import escape
from sweeper.store.placeholders import Redactor

_FORMAT = "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"


class _Redacting(logging.Formatter):
    """Hides secrets in Hydra's log file, which goes straight into the sweep folder and not through the engine."""

    def format(self, record: logging.LogRecord) -> str:
        context = AttemptContext.received()
        # It is made anew for each record, because the project may load its .env after logging is set up.
        return Redactor(context.secrets if context else [], os.environ).text(super().format(record))


def start(hydra_config: str, cfg: DictConfig, function: Callable[..., object], root: str) -> None:
    run_dir = os.environ["SWEEPER_RUN_DIR"]
    places = {
        "mode": "MULTIRUN",
        "run": {"dir": run_dir},
        "sweep": {"dir": os.path.dirname(run_dir), "subdir": os.path.basename(run_dir)},
        "runtime": {"cwd": root, "output_dir": run_dir},
    }
    whole = cfg.copy() if OmegaConf.get_type(cfg) is dict else DictConfig(OmegaConf.to_container(cfg))
    OmegaConf.set_struct(whole, False)
    whole.hydra = OmegaConf.merge(
        OmegaConf.structured(HydraConf), json.loads(hydra_config), map_text(places, escape)
    )
    setup_globals()
    HydraConfig.instance().set_config(whole)
    if getattr(getattr(function, "__code__", None), "co_name", None) != "decorated_main":
        return
    job = HydraConfig.get().job
    file = logging.FileHandler(f"{run_dir}/{job.name}.log", encoding="utf-8")
    file.setFormatter(_Redacting(_FORMAT))
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout), file]
    logging.basicConfig(level=logging.INFO, format=_FORMAT, handlers=handlers, force=True)
    if job.chdir or (job.chdir is None and not version.base_at_least("1.2")):
        os.chdir(run_dir)
