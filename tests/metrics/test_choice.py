"""What a sweep that names no metric is ranked by."""

from array import array
from types import SimpleNamespace

import pytest

from sweeper.report.ranking.choice import choose
from sweeper.store.series.columns import Column


def choice(recorded="", printed="", logged=""):
    sources = dict.fromkeys(recorded.split(), "files") | dict.fromkeys(printed.split(), "printed")
    sources |= dict.fromkeys(logged.split(), "logged")
    runs = [
        SimpleNamespace(
            metrics={name: 1 if "fixed" in name else value + at for at, name in enumerate(sources)}
        )
        for value in (1, 2)
    ]
    table = SimpleNamespace(
        columns={name: Column(array("q", [0, 1]), [1, 1]) for name in sources if "curve" in name}
    )
    return choose(SimpleNamespace(runs=runs, axes=[], sources=lambda run: sources, table=lambda run: table))


@pytest.mark.parametrize(
    ("recorded", "printed", "metric"),
    [
        ("accuracy", "val_loss", "accuracy"),
        ("loss", "val_loss", "val_loss"),
        ("acc train_loss", "val_acc", "val_acc"),
        ("", "loss accuracy/top5 accuracy/top1", "accuracy/top1"),
        ("training_score training_rmse rmse", "", "rmse"),
        ("val/acc_best val/acc", "", "val/acc"),
        ("val/box_loss val/loss", "", "val/loss"),
        ("val/box_loss val/cls_loss m/recall m/mAP50(B) m/mAP50-95(B)", "", "m/mAP50-95(B)"),
        ("", "training_l2 valid_1_l2", "valid_1_l2"),
        ("val_macro_f1 val_micro_f1 val_loss", "", "val_loss"),
        ("energy fixed", "", "energy"),
        ("", "loss fixed_precision", "loss"),
        ("", "loss banner grad_norm_curve", "loss"),
        ("", "val_loss curve", "val_loss"),
        ("", "loss fixed_curve", "loss"),
        ("", "partial_val_loss val_acc", "val_acc"),
        ("loss grad_norm", "", "loss"),
    ],
)
def test_the_guess(recorded, printed, metric):
    assert choice(recorded, printed).metric == metric


@pytest.mark.parametrize(
    ("recorded", "printed", "candidates"),
    [
        ("", "set_0-auc set_1-auc loss", "set_0-auc set_1-auc"),
        ("", "G_loss D_loss", "G_loss D_loss"),
        ("", "loss loss_2", "loss loss_2"),
        ("fold0/val_acc fold1/val_acc", "val_loss", "fold0/val_acc fold1/val_acc"),
        ("val/a_loss val/b_loss train/loss", "", "val/a_loss val/b_loss"),
        ("val_loss_fixed train_loss loss", "", "val_loss_fixed train_loss loss"),
        ("train_loss val_cindex", "", "val_cindex train_loss"),
        ("", "read fixed", "read"),
        ("", "rate", "rate"),
        ("", "loss fixed_score_curve", "fixed_score_curve loss"),
        ("", "loss P@1_curve", "P@1_curve loss"),
        ("", "loss td_error curve", "curve td_error"),
        ("", "partial_test_loss loss acc", "acc loss partial_test_loss"),
        ("kappa times.evaluation", "loss", "kappa loss"),
        ("", "fit test", "test fit"),
    ],
)
def test_no_guess(recorded, printed, candidates):
    made = choice(recorded, printed)
    assert (made.metric, made.candidates) == (None, candidates.split())


def test_one_number_in_two_sources_is_no_doubt():
    assert choice(recorded="eval_loss", logged="eval/loss").metric == "eval/loss"
