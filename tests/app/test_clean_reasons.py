"""`clean` says why it keeps what it keeps."""

from sweeper.app.clean import LARGE_BYTES
from sweeper.cli.clean import clean
from tests.folders import Writer
from tests.report.sweeps import grid


def test_every_file_that_stays_has_a_reason(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = Writer(tmp_path / "s", grid(a=[1, 2, 3]), metric={"name": "loss"})
    for run, loss in zip(writer.runs, (1, 1, 2), strict=True):
        writer.attempt(run, [{"loss": loss}])
        (own := writer.folder.run_dir(run.id)).mkdir(exist_ok=True)
        (own / "model.txt").write_bytes(bytes(2 * LARGE_BYTES))
        (own / "plot.png").write_bytes(bytes(10))
    (aside := writer.folder.set_aside("1")).mkdir(parents=True)
    (aside / "old.pt").touch()
    clean(str(writer.finish().path), 1, yes=True)
    said = " ".join(capsys.readouterr().out.split())
    for reason in (
        "Kept whole, for the lowest loss (4.2 MB):",
        "That is more than 1, since some tie",
        "Kept, since .txt files may hold results: 1 large file (2.1 MB).",
        f"The largest: s/runs/{writer.runs[2].id}/files/model.txt",
        "Kept, since each is under 1.0 MB: 1 file (10 B).",
        "Kept, so that a redo loses nothing: s/set-aside.",
        "There is nothing to delete.",
    ):
        assert reason in said
