"""Chooses what another machine gets of a project: the files that may leave, and the held-back ones that runs need."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from sweeper import notify
from sweeper.formatting import count, listed
from sweeper.model import Sweep
from sweeper.project.mentions import SCRIPTS_AND_CONFIGS, Mentions, is_small
from sweeper.project.scan import Tree
from sweeper.store.holding import Held, HoldingRule
from sweeper.store.key_contents import known_secrets
from sweeper.store.placeholders import Redactor

_MOST_NAMED = 20  # of the secret files in one folder


@dataclass(frozen=True)
class Selection:
    """Holds paths relative to the project's root."""

    files: list[Path]
    secrets: list[Path]  # held back, and needed
    held_back: list[Path]  # and not needed

    @property
    def notes(self) -> list[str]:
        """Say what stays here although nothing ignores it."""
        names = listed(list(map(str, self.held_back)))
        return (
            [f"Not sent, as they are private or look like keys, and the sweep does not name them: {names}."]
            if names
            else []
        )

    @property
    def secret_names(self) -> list[str]:
        """Name each secret file. Many in one folder, as of a private data set, are named by that."""
        by_folder: dict[Path, list[Path]] = {}
        for file in self.secrets:
            by_folder.setdefault(Path(*file.parts[:-1][:1]), []).append(file)
        return [
            name
            for folder, files in by_folder.items()
            for name in (
                [f"{count(len(files), 'file')} in {folder}/"]
                if folder.parts and len(files) > _MOST_NAMED
                else map(str, files)
            )
        ]


def secrets_of(sweep: Sweep) -> Redactor:
    """Return what finds the values that no file may hold, those of the config's own secret variables included."""
    return known_secrets(sweep.secrets, notify.environment(notify.variables(sweep.settings)))


def select(
    sweep: Sweep, also: Iterable[str] = (), belongs: Callable[[Path], bool] = lambda file: True
) -> Selection:
    """Sort the files that `belongs` accepts. `also` has more commands or paths that the machine will use.

    A key file that git ignores is sent like any other, if it is needed. One that `.skyignore` names never is.
    """
    tree, rule = Tree(sweep.root), HoldingRule(sweep.root, secrets_of(sweep))
    reasons = {file: rule.reason(file) for file in tree.files() if belongs(file)}
    named = Mentions(sweep, tree, also)

    def is_needed(file: Path, reason: Held) -> bool:
        # A folder of data or weights is needed whole, but not for a key file or a script that was left in it.
        is_data = reason is not Held.NAME and file.suffix != ".sh"
        return file in named.files or (is_data and not named.folders.isdisjoint(file.parents))

    secrets = {file for file, reason in reasons.items() if reason and is_needed(file, reason)}
    for file in filter(belongs, named.files - reasons.keys()):
        if is_small(sweep.root / file) and not tree.is_skyignored(file):
            reason = rule.reason(file)
            # Ignored data stays home, also where it is private.
            if reason and (reason is not Held.PRIVATE or file.suffix in (".py", *SCRIPTS_AND_CONFIGS)):
                secrets.add(file)
    return Selection(
        [file for file, reason in reasons.items() if not reason],
        sorted(secrets),
        [file for file, reason in reasons.items() if reason and file not in secrets],
    )


def notes_for_cluster(sweep: Sweep) -> list[str]:
    """Say which secret files the other machines of a Ray cluster get, and which files are held back."""
    project = select(sweep)
    secret = f"The cluster's other machines get these as secrets: {', '.join(project.secret_names)}."
    return [secret, *project.notes] if project.secrets else project.notes
