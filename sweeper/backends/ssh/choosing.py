"""Works out which SSH hosts a sweep would use. `plan`, `run` and `doctor` all ask here."""

from collections.abc import Iterator, Sequence

from sweeper.backends.base import Finding
from sweeper.backends.ssh.survey import Survey as Survey
from sweeper.backends.ssh.survey import reach_all, survey_all
from sweeper.errors import SweeperError, Unfinished
from sweeper.model import Run, Sweep
from sweeper.schedule.capacity import never_fits
from sweeper.settings.hosts import SshHost, chosen_hosts


def survey(sweep: Sweep, hosts: Sequence[SshHost]) -> list[Survey]:
    return survey_all(hosts, sweep.takes_gpus)


def usable(sweep: Sweep, found: Sequence[Survey], to_do: Sequence[Run]) -> list[Survey]:
    """Return the hosts that can be used, the best head first. Raise if they cannot do the runs."""
    if not (able := [one for one in found if not one.problem]):
        kind = Unfinished if any(one.may_return for one in found) else SweeperError
        raise kind("None of the hosts can be used.")
    demands = {(run.gpus, run.cpus, run.gpu_memory_gib): run for run in to_do}.values()
    for run in demands:
        if problem := never_fits(run, [one.machine for one in able]):
            raise SweeperError(f"{sweep.source}: {problem}")
    # The controller checks that the runs fit as soon as it has one machine, which is its own.
    return sorted(able, key=lambda one: any(never_fits(run, [one.machine]) for run in demands))


def examine(named: str | Sweep) -> Iterator[Finding]:
    """Yield `doctor`'s findings on some hosts, or on those of a sweep."""
    if isinstance(named, str):  # a host without a GPU is fine for some sweeps
        found = survey_all(chosen_hosts(named, []), takes_gpus=True, leaves_out_cpus=False)
    elif named.settings.hosts:
        found = survey(named, named.settings.hosts)
    else:
        raise SweeperError(
            f"{named.source} has no sweeper.hosts. Name them: sweeper doctor --hosts lab1,lab2"
        )
    for one in found:
        if one.problem:
            yield Finding(one.host.name, "fault", f"it {one.problem}")
            continue
        driver = f". Its driver runs CUDA {one.driver[0]}" if one.driver else ". No GPU would be used"
        yield Finding(one.host.name, "ok", f"{one.description}{driver}")
        yield from (Finding(one.host.name, "note", f"it {note}") for note in one.notes)
    if (able := [one for one in found if not one.problem])[1:]:
        head, *others = able
        for one, problem in zip(others, reach_all(others, head), strict=True):
            where = f"{head.host.name} at {head.address}"
            if problem:
                text = f"it cannot reach {where}: {problem}. Hosts must reach one another on any port. "
                yield Finding(
                    one.host.name, "fault", f"{text}If that address is wrong, set it in sweeper.hosts"
                )
            else:
                yield Finding(one.host.name, "ok", f"it reaches {where}")
