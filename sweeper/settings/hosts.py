"""Defines `sweeper.hosts`, the machines that are reached by SSH."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from sweeper.errors import SweeperError
from sweeper.settings.base import Section

_NUMBER = re.compile(r"[0-9]{1,3}")


class SshHost(Section):
    name: str
    """What you type after `ssh`, such as `lab1` or `me@lab2`. Ports and options belong in `~/.ssh/config`."""

    gpus: list[NonNegativeInt] | None = None
    """The GPUs that runs may use, as `nvidia-smi` numbers them. Unset, they use all, or those in the host's
    `CUDA_VISIBLE_DEVICES`.
    """

    dir: str = ".sweeper/hosts"
    """The one folder under which sweeper writes there. A relative path starts at the home folder. Hosts may
    share it, but a local disk is faster.
    """

    address: str | None = None
    """The IPv4 address at which the other hosts reach it. Unset, it is the one that your `ssh` arrives at."""

    @field_validator("name")
    @classmethod
    def _is_no_option(cls, name: str) -> str:
        if not re.fullmatch(r"(\w[\w.@-]*@)?\w[\w.-]*", name, re.ASCII) or len(name) > 200:
            raise ValueError(
                f"{name!r} is not a host's name. Write what you type after `ssh`, such as lab1 or me@lab2, "
                "and put ports and options in ~/.ssh/config"
            )
        return name

    @field_validator("gpus", mode="before")
    @classmethod
    def _as_list(cls, gpus: object) -> object:
        if isinstance(gpus, bool | int):
            raise ValueError("list the GPUs by their numbers in nvidia-smi, such as [0, 1]")
        gpus = gpus.split(",") if isinstance(gpus, str) else gpus
        if isinstance(gpus, list) and (not gpus or any(isinstance(one, bool) for one in gpus)):
            raise ValueError("list at least one GPU by its number, or leave this out to use them all")
        return gpus

    @field_validator("gpus")
    @classmethod
    def _each_once(cls, gpus: list[int] | None) -> list[int] | None:
        return gpus and sorted(set(gpus))

    @field_validator("dir")
    @classmethod
    def _is_a_folder_of_its_own(cls, text: str) -> str:
        path = PurePosixPath(text.removeprefix("~/"))
        if not re.fullmatch(r"[\w./][\w./@+-]*", str(path)) or not path.name or ".." in path.parts:
            raise ValueError(
                f"{text!r} cannot be used. Name a folder for sweeper alone, without spaces or variables, "
                "such as /scratch/me/sweeper or ~/sweeper"
            )
        return str(path)

    @field_validator("address")
    @classmethod
    def _is_ipv4(cls, address: str | None) -> str | None:
        found = re.fullmatch(r"([0-9]+)\.([0-9]+)\.([0-9]+)\.([0-9]+)", address or "")
        if address is not None and not (found and all(int(part) < 256 for part in found.groups())):
            raise ValueError(f"{address!r} is not an IPv4 address such as 10.0.0.5")
        return address


def entries(value: object) -> Any:
    """Turn names into mappings. In `lab1:0,1,lab2`, a bare number is one more GPU of the host before it."""
    if value is None:
        return []
    found: list[Any] = []
    takes_more = False
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, bool):
            raise ValueError("YAML reads a bare NO, ON or YES as true or false. Put the name in quotes")
        if not isinstance(item, str | int):
            found, takes_more = [*found, item], False
            continue
        for word in filter(None, map(str.strip, str(item).split(","))):
            name, colon, gpu = word.partition(":")
            if _NUMBER.fullmatch(word) and takes_more:
                found[-1]["gpus"].append(int(word))
            elif word.isdigit() or (colon and not _NUMBER.fullmatch(gpu)):
                raise ValueError(
                    f"{word!r} is not a host. Write lab1, or lab1:0,1 for two of its GPUs, "
                    "and put ports and options in ~/.ssh/config"
                )
            else:
                found.append({"name": name, "gpus": [int(gpu)]} if colon else {"name": name})
                takes_more = bool(colon)
    return found


def distinct(hosts: list[SshHost]) -> list[SshHost]:
    names = [host.name for host in hosts]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]} is listed twice. For several of its GPUs, write {twice[0]}:0,1")
    return hosts


SshHosts = Annotated[list[SshHost], BeforeValidator(entries), AfterValidator(distinct)]


def chosen_hosts(flag: str | None, configured: Sequence[SshHost]) -> tuple[SshHost, ...]:
    """Return the hosts that `--hosts` names, each with what the config says of it, or else the config's."""
    if flag is None:
        return tuple(configured)
    try:
        named: list[SshHost] = TypeAdapter(SshHosts).validate_python(flag)
    except ValidationError as error:
        raise SweeperError(f"--hosts: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    if not named:
        raise SweeperError("--hosts names no host. Write them as you would after `ssh`: --hosts lab1,me@lab2")
    known = {host.name: host for host in configured}
    return tuple(
        known.get(one.name, one).model_copy(update=one.model_dump(exclude_unset=True)) for one in named
    )
