"""docs/guides/tutorial.md, from top to bottom."""

import pytest

import sweeper
from tests import manual
from tests.project import wait_for
from tests.standins.inbox import TOKEN, Inbox


@pytest.mark.slow
def test_the_week(project):
    with Inbox() as inbox:
        project.env |= {"NOTIFY_URL": inbox.url, "WANDB_MODE": "disabled"}
        said = "".join(manual.follow(project, "guides/tutorial.md"))
        wait_for(lambda: len(inbox.messages) >= 4)
    assert TOKEN not in said and "Best: " in inbox.messages[0][1]
    assert "8 runs added" in said and "Pruned 8 runs" in said
    assert "Nothing was recorded" in said and "24 runs (0 done, 24 new)" in said
    assert "Differs in" in said and "Mixed code" not in said
    assert "Share of the variance, by axis: lr" in said and "Freed" in said

    fit, test = (sweeper.load(project.path / "sweeps" / name).summary() for name in ("fit", "test"))
    assert sorted(zip(fit.runs, fit.steps, strict=True)) == [(2, 60)] * 9 + [(5, 80)] * 3
    assert fit.val_loss.min() > 0.2, "the training loss, which the bug logged, goes far below this"
    assert set(zip(test.lr, test.batch, strict=True)) == set(zip(fit.lr[:3], fit.batch[:3], strict=True))
    assert "test\\_loss" in (project.path / "sweeps/test/report/configs.tex").read_text()
    project.assert_nothing_is_left()
