"""A script's own calls cannot carry a held-back file to W&B or into the sweep folder. The keys are made up."""

from sweeper import tracking
from tests.folders import Writer
from tests.tracking.test_scripts import attempt

SCRIPT = """
    import contextlib, glob, io, os, wandb
    early = wandb.Artifact("early", "code")
    early.add_file("mine.txt")
    early.add_file("plain.txt")
    run = wandb.init()
    with open(os.open("model.txt", os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
        file.write("weights")
    late = wandb.Artifact("late", "code")
    late.add_dir("conf")
    late.add_file(".env", name="settings")
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for name in ("*.txt", ".env", "conf/*"):
            wandb.save(name)
        run.log_artifact(early)
        run.log_artifact(late)
        run.log_code(".", include_fn=lambda path, root: path.endswith(".txt"))
    print(said.getvalue())
    run.log({"loss": 1})
    wandb.finish()
"""


def test_held_back_files_reach_neither_wandb_nor_the_folder(server, tmp_path):
    root = tmp_path / "project"
    writer = Writer(root / "s", [{"lr": 0.5}])
    (root / "conf").mkdir()
    for name in ("plain.txt", "conf/plain.yaml"):
        (root / name).write_text("plain")
    for name in ("mine.txt", "conf/mine.yaml", ".env"):
        (root / name).write_text("MADE_UP")
        (root / name).chmod(0o644 if name == ".env" else 0o600)
    (root / "conf/auth.yaml").write_text("api_key: MADE_UP_" + "0123456789")

    assert "mine.txt is not sent to W&B: it is more private" in attempt(writer, SCRIPT)
    tracking.sync(writer.finish(), print)
    kept = [path.read_bytes() for path in writer.folder.path.rglob("*") if path.is_file()]
    assert not any(b"MADE_UP" in content for content in kept)
    saved = {
        name
        for run in server.runs.values()
        for name in run.files
        if name.endswith((".txt", "l.yaml", "n.yaml"))
    }
    assert saved == {"plain.txt", "model.txt", "conf/plain.yaml"}
    assert set(server.versions("early")[0].files) == {"plain.txt", "wandb_manifest.json"}
    assert set(server.versions("late")[0].files) == {"plain.yaml", "wandb_manifest.json"}
