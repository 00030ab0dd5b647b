"""What a metric's name means: whether less or more is better, and whether it is a score."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from launcher.config.schema import app_of

Goal = Literal["min", "max"]

# The metric that holds what a program's function has returned.
OBJECTIVE = "objective"

LESS_IS_BETTER = frozenset(
    """
    loss losses cost error errors err mse rmse mae msle rmsle mape smape mase nrmse nmse rmspe
    medae sse nll nllloss ce bce xent crossentropy perplexity ppl bpb bpc bpd wer cer eer fpr fnr
    fid kid fvd lpips mcd epe mpjpe ece brier crps regret latency misclassification
    """.split()  # noqa: SIM905
)
MORE_IS_BETTER = frozenset(
    """
    accuracy accuracies acc f1 f2 fbeta fscore fmeasure precision recall specificity sensitivity
    auc auroc auprc aucroc rocauc aupr ap map iou miou dice jaccard mcc kappa r2 em exactmatch
    bleu sacrebleu rouge rougel rougelsum meteor chrf cider bertscore ndcg mrr psnr ssim pesq stoi
    pearson pearsonr spearman spearmanr reward rewards return returns throughput mfu
    likelihood loglikelihood loglik elbo
    """.split()  # noqa: SIM905
)
# Phrases that mean something else than their words do, as the one word that stands for them.
PHRASES = {
    r"neg(ative)? (log )?(likelihood|loglikelihood|loglik|elbo)": "nll",
    r"(dice|iou|jaccard|ssim|reward) loss|loss (dice|iou|jaccard|ssim)": "loss",
    r"cross entropy|bits per (byte|char|character|dim)": "loss",
    r"false (positive|negative) rate|edit distance": "error",
    r"exact match|(has|no) ans (exact|f1)|best exact": "accuracy",
    r"(success|win|hit) rate|explained variance|r squared|r 2|f 1": "accuracy",
    r"(examples|samples|tokens|images|steps|tflops) per sec(ond)?": "throughput",
    r"best (\w+ )+(epoch|step|iter|iteration)": "index",
}
# With one of these, a name is about a score and is no score itself, as loss_scale or acc_std.
DERIVED = frozenset(
    """
    scale scaler std stdev stddev stderr var variance sem weight coef coeff lambda factor threshold
    thresh
    delta diff difference gap ratio change drop gain improvement reduction increase decrease
    inv inverse minus non not no count num steps epochs index idx time lr grad code
    """.split()  # noqa: SIM905
)
NEGATIONS = ("neg", "negative", "negated")
VALIDATION_WORDS = ("eval", "evaluation", "val", "valid", "validation", "dev", "holdout", "heldout")
SPLIT_WORDS = (*VALIDATION_WORDS, "test", "train", "training")
HELD_OUT = ("eval_", "best_eval_", "validation_")
# A metric with one of these words tells how a run went, and not how good its model is.
BOOKKEEPING = {"lr", "learning", "time", "timestamp", "runtime", "elapsed", "seconds", "duration"}
COUNTERS = {"epoch", "epochs", "step", "steps", "global", "iter", "iteration", "batch", "seed"}
SPEEDS = {"throughput", "latency", "mfu", "sec", "second"}


class ResultRules:
    """How an app's results are read, from a run's stored config values and metric names.

    These rules suit a program that names its own metrics. An app that knows more has a subclass.
    """

    # Metrics that are measured on training batches, although `eval.metric` may have their name.
    training_metrics: Sequence[str] = ()
    # The metric by which a run says how it is to be judged, unless a key names another.
    returned_metric: str | None = None

    def goal(self, metric: str, config: Mapping[str, Any]) -> Goal | None:
        """The direction of a metric for which no key gives one."""
        asked = config["eval"]["metric"]
        return evaluation_goal(asked, None) if _is_evaluated(metric, asked) else known_goal(metric)

    def other_objectives(self, names: Sequence[str]) -> list[str]:
        """What to rank by without a loss: validation, then test, then the rest, then training."""
        by_rank: defaultdict[tuple[int, bool], list[str]] = defaultdict(list)
        for name in names:
            words = set(words_of(name))
            is_known, subject = known_goal(name) is not None, words - set(SPLIT_WORDS)
            if words & SPEEDS or (not is_known and (words & BOOKKEEPING or subject <= COUNTERS)):
                continue
            if not words.isdisjoint(VALIDATION_WORDS):
                split = 0
            else:
                split = 1 if "test" in words else 3 if words & {"train", "training"} else 2
            # A loss is the default objective, however it is spelled.
            by_rank[split, subject != {"loss"}].append(name)
        candidates = by_rank[min(by_rank)] if by_rank else []
        return [name for name in candidates if known_goal(name)] or candidates

    def may_be_of_one_batch(self, metric: str) -> bool:
        """Whether a metric is too noisy to delete checkpoints by, unless the user names it."""
        return False

    def keeps_best(self, config: Mapping[str, Any]) -> bool:
        """Whether the run's result is its best checkpoint, and not its last."""
        return False

    def in_report(self, names: Sequence[str]) -> list[str]:
        """The metrics that get a column in the HTML report."""
        return list(names)

    def in_summary(self, names: Sequence[str]) -> list[str]:
        """The metrics that are printed when a single run ends."""
        return [name for name in names if name == "loss" or name.startswith(HELD_OUT)]

    def step_noun(self, names: Sequence[str]) -> str:
        """What the steps of a run with these metrics count."""
        return "step"


def rules_of(*configs: Mapping[str, Any]) -> ResultRules:
    """The rules of these runs' app. Runs of several apps are read by the general ones."""
    found = {app_of(config["task"]).result_rules for config in configs}
    return found.pop() if len(found) == 1 else ResultRules()


def words_of(metric: str) -> list[str]:
    """Lower-case words, however they are joined: Loss/val, valLoss and VAL_LOSS have the same."""
    words = []
    for token in re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", metric)):
        words += _known_words(token.lower()) or [
            word
            for part in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", token) or [token]
            for word in _known_words(part.lower()) or [part.lower()]
        ]
    return words


def _known_words(token: str) -> list[str]:
    """Reads bleu4 as bleu, and valloss or top1acc as two words. Empty if the token is unknown."""
    for lead in ("", *SPLIT_WORDS, "neg", "log", "top1", "top5"):
        if token.startswith(lead):
            rest = token.removeprefix(lead)
            for word in (rest, rest.rstrip("0123456789")):
                if word in LESS_IS_BETTER or word in MORE_IS_BETTER:
                    return [lead, word] if lead else [word]
    return []


def known_goal(metric: str) -> Goal | None:
    """By well-known words alone. None if the name has none, or words that disagree."""
    if re.search(r"(^|[\W_])1 ?- ?[a-zA-Z]|^1/|^-", metric):  # arithmetic, as in 1-accuracy
        return None
    text = " ".join(words_of(metric))
    for phrase, word in PHRASES.items():
        text = re.sub(rf"\b({phrase})\b", word, text)
    words = text.split()
    is_less, is_more = (not kind.isdisjoint(words) for kind in (LESS_IS_BETTER, MORE_IS_BETTER))
    if is_less == is_more or not DERIVED.isdisjoint(words):
        return None
    if negations := [place for place, word in enumerate(words) if word in NEGATIONS]:
        # As in scikit-learn's neg_log_loss. But neg_recall may be that of the negative class.
        is_negated_cost = LESS_IS_BETTER.isdisjoint(words[: negations[0]]) and is_less
        return "max" if is_negated_cost and "false" not in words else None
    return "min" if is_less else "max"


def evaluation_goal(metric: str, declared: Goal | None) -> Goal | None:
    """The direction of eval.metric. The trainer logs each term that it minimises as NAME_loss."""
    return declared or known_goal(metric) or ("min" if metric.endswith("_loss") else None)


def goal_of(metric: str, config: Mapping[str, Any]) -> Goal | None:
    """The direction of a logged metric in a run with these config values."""
    if goal := declared_goal(metric, config):
        return goal
    return rules_of(config).goal(metric, config)


def declared_goal(metric: str, config: Mapping[str, Any]) -> Goal | None:
    """A goal key holds for the metric that stands beside it, and for no other."""
    search, evaluation = config["search"], config["eval"]
    is_evaluated = _is_evaluated(metric, evaluation["metric"])
    is_searched = metric == search["objective"] if search["objective"] else is_evaluated
    if search["goal"] and is_searched:
        return search["goal"]
    if metric in rules_of(config).training_metrics:
        return None  # eval.metric means the held-out metric of that name
    return evaluation["goal"] if is_evaluated else None


def _is_evaluated(name: str, eval_metric: str) -> bool:
    return name == eval_metric or is_held_out_form(name, eval_metric)


def is_held_out_form(name: str, metric: str) -> bool:
    """Whether `name` is `metric` on validation data, as eval_loss and Loss/val are for loss."""
    words = words_of(name.removeprefix("best_") if name.startswith("best_eval_") else name)
    rest = [word for word in words if word not in VALIDATION_WORDS]
    return rest != words and rest == words_of(metric.removeprefix("eval_"))
