"""The direction of a metric: well-known words, goal keys, and what planning refuses."""

import pytest

from launcher.config.goals import goal_of, known_goal
from tests.helpers import LINE, plan, problems, script

LESS = """loss val_mse WER nll Loss/val valLoss VALLOSS val.rmse error_rate top1_error ppl test-CER
eval/perplexity val_loss_epoch dice_loss cross_entropy neg_log_likelihood logloss valMAE val_mape
FID latency_p99_ms false_positive_rate bits_per_dim brier_score l1_loss eval_mlm_loss"""
MORE = """accuracy top1_acc Acc@1 f1 valF1 F1-score bleu BLEU4 rougeL neg_loss r2 R² val_mAP mIoU
neg_mean_squared_error exact_match eval_HasAns_exact eval_NoAns_f1 ndcg@10 log_likelihood val/AUROC
episode_return success_rate examples_per_second best_eval_accuracy explained_variance"""
UNKNOWN = """epoch lr time score widgets glossary_size terror accel mapping loss_scale reward_std
acc_loss accuracy_error loss_weight 1-accuracy one_minus_acc neg_recall loss_neg grad_norm top5
error_reduction best_acc_epoch grad_acc false_negative_error_gap eval_best_f1_thresh 損失"""


@pytest.mark.parametrize(("names", "goal"), [(LESS, "min"), (MORE, "max"), (UNKNOWN, None)])
def test_well_known_words(names, goal):
    assert {name: known_goal(name) for name in names.split()} == dict.fromkeys(names.split(), goal)


def test_a_goal_key_holds_for_its_own_metric_alone():
    config = plan(*LINE[2:], "eval.metric=seen", "eval.goal=max").config.to_values()
    names = ("eval_seen", "best_eval_seen", "validation_seen", "eval_loss", "eval_in_order")
    assert [goal_of(name, config) for name in names] == ["max", "max", "max", "min", None]

    config = plan(*LINE[2:], "eval.goal=max").config.to_values()
    assert [goal_of(name, config) for name in ("eval_loss", "loss")] == ["max", "min"]

    searched = script("", "search={trials:2,objective:gain,goal:max}")
    config = plan(*searched).config.to_values()
    assert [goal_of(name, config) for name in ("gain", "loss", "other")] == ["max", "min", None]


def test_the_trainers_loss_terms_are_minimised_whatever_their_names():
    config = plan(*LINE[2:], "eval.metric=count_loss").config.to_values()
    assert goal_of("eval_count_loss", config) == "min"


def test_an_unknown_direction_is_refused_before_anything_runs():
    assert "Add eval.goal=max or min" in problems("eval.metric=loss_scale")[0]
    search = ("search.trials=2", "eval={metric:seen,goal:max}", *LINE[2:])
    assert "Add search.goal=max" in problems(*search, "search.objective=eval_in_order")[0]
    assert plan(*search, "search.objective=eval_seen").config.search.goal is None
