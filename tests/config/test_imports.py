"""Following the imports of the user's code, for resolvers and for what a rented machine must install."""

from sweeper.project.imports import outside_imports
from sweeper.project.user_code import UserCode


def test_imports_are_followed_through_packages_and_past_files_that_do_not_parse(here):
    here.write(
        "job.py", '"""\nimport only_in_a_docstring\n"""\nimport sweeper, pack.a, broken\ndef main(cfg): pass'
    )
    here.write("pack/a.py", "from . import b\ntry: import optional\nexcept ImportError: pass")
    here.write("pack/b.py", "def late():\n    from far.away import thing\nimport job")
    here.write("broken.py", "def (")
    here.write("sweeper/__init__.py", "import ray")
    here.config()
    assert outside_imports(here.load()) == {"sweeper", "optional", "far.away.thing"}


def test_a_resolver_is_found_under_src_and_a_variable_in_a_utf_16_dotenv(here):
    here.write("job.py", "import dotenv\nfrom lib.setup import ready")
    here.write("src/lib/setup.py", "OmegaConf.register_new_resolver('twice', print)")
    (here.path / ".env").write_text("DATA=/data\r\n", encoding="utf-16")
    code = UserCode(here.path, "job:main", None)
    assert [code.supplies(name) for name in ("twice", "thrice", "$DATA", "$OTHER")] == [
        True,
        False,
        True,
        False,
    ]
