"""Lets a run's Hydra app compose a config that names a launcher which is not installed. A run launches nothing.

Hydra imports this file as a plugin, in any Python that the user has. A real plugin's config replaces the empty one.
"""

from hydra.core.config_store import ConfigStore

_store = ConfigStore.instance()
for _name in ("submitit_slurm", "submitit_local", "joblib", "ray", "ray_aws", "rq"):
    if f"{_name}.yaml" not in _store.repo.get("hydra", {}).get("launcher", {}):
        _store.store(group="hydra/launcher", name=_name, node={}, provider="sweeper")
