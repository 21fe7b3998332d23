"""Knows the names under which keys are kept."""

import fnmatch
import re
from pathlib import PurePath

_FOLDERS = """
    .ssh .aws .azure .config .kube .sky .gnupg .docker .nebius .lambda_cloud .runpod .kaggle .huggingface
    .secrets
"""
_FILES = """
    .env .env.* *.env .envrc .netrc _netrc .pypirc .npmrc .git-credentials .pgpass .htpasswd .s3cfg .boto
    rclone.conf .vast_api_key lambda_keys *.pem *.key *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx id_rsa* id_dsa*
    id_ecdsa* id_ed25519* credentials *service[-_]account*.json client_secret*.json kaggle.json
"""
# Code with such a name, as in token.py, is as a rule about keys and holds none. `tokens.txt` is a vocabulary.
_TELLING_NAME = (
    r"([\w.-]*[._-])?(secrets?|credentials|passwords?|api[_-]?keys?|token|wandb[_-]key)"
    r"\.(txt|json|ya?ml|toml|ini|cfg|conf|sh|csv|pickle)"
    r"|\.?((hf|wandb|github|api|access|auth)[_-]?(token|key)|secrets?|token)|secrets\.py"
)
_KEY_FOLDERS = frozenset(_FOLDERS.split())
_KEY_NAME = re.compile("|".join([*map(fnmatch.translate, _FILES.split()), _TELLING_NAME]))


def is_key_name(name: str, is_folder: bool = False) -> bool:
    """Return whether a file's or a folder's own name is one under which keys are kept."""
    return name in _KEY_FOLDERS if is_folder else bool(_KEY_NAME.fullmatch(name.lower()))


def is_key_path(path: PurePath) -> bool:
    return is_key_name(path.name) or not _KEY_FOLDERS.isdisjoint(path.parts[:-1])
