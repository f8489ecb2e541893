"""What the columns of a log mean, under the headings that Keras, TFF and people give them."""

import re
from collections import Counter
from collections.abc import Sequence

from tffdp.data.spreadsheet import column_key
from tffdp.errors import UsageError

SPLITS = ("train", "val", "test")
SCORES = ("acc", "rmse", "loss", "balanced_acc", "f1", "roc_auc", "mae", "r2")
# Every log has these columns once it is read, though they may be empty.
STANDARD = ["epsilon", "train_acc", "train_loss", "val_acc", "val_loss", "sigma"]
MEASURES = {*STANDARD, *(f"{split}_{score}" for split in SPLITS for score in SCORES)}
# The first of these that a log has counts its rounds. TFF's CSVFileReleaseManager writes `key`.
COUNTERS = ("round", "epoch", "iteration", "step", "key")

_SPLIT_LABELS = {"train": "Training", "val": "Validation", "test": "Test"}
_SCORE_LABELS = {
    **{"acc": "accuracy", "balanced_acc": "balanced accuracy", "f1": "F1", "roc_auc": "ROC-AUC"},
    **{"rmse": "RMSE", "mae": "MAE", "r2": "R²"},
}
_SAME_WORD = {
    **{"round_num": "round", "noise_multiplier": "sigma", "σ": "sigma"},
    **{"ε": "epsilon", "eps": "epsilon"},
    **{"training": "train", "validation": "val", "accuracy": "acc"},
}
_LOOSE_WORDS = {
    **dict.fromkeys(["valid", "eval", "evaluation", "dev"], "val"),
    **{"testing": "test", "rounds": "round", "rnd": "round", "epochs": "epoch", "steps": "step"},
    **{"iter": "iteration", "iterations": "iteration", "losses": "loss", "auroc": "roc_auc"},
}
_LOOSE_PHRASES = {
    r"(sparse_)?(categorical|binary)_acc|top_?1_acc|acc@?1": "acc",
    r"root_mean_squared_error": "rmse",
    r"mean_absolute_error": "mae",
    r"(f1|r2)_score": r"\1",
    r"(privacy_)?epsilon(_spent|_so_far)?|(total|cumulative|spent|dp)_epsilon": "epsilon",
    r"privacy_(budget|spent|loss|cost)(_epsilon)?": "epsilon",
    r"noise_mult(iplier)?": "sigma",
    r"(comm|communication|fl|federated)_round|round_(num|number|no|idx|index|id)": "round",
    # These words only say where a figure was made.
    r"client_work|current_round_metrics|metrics|global|server|model|avg|average|mean": "",
    r"centrali[sz]ed|aggregated": "",
}
# Any of these words marks the header, under a title or a note.
HINTS = {"round", "epoch", "acc", "accuracy", "loss", *MEASURES}


def label_of(column: str, *, short: bool = False) -> str:
    """For an axis, or with `short` for a table: "Validation accuracy" or "Val. acc."."""
    split, _, score = column.partition("_")
    if split not in SPLITS or not score:
        return column
    label = f"{_SPLIT_LABELS[split]} {_SCORE_LABELS.get(score, score)}"
    return label.replace("Validation", "Val.").replace("accuracy", "acc.") if short else label


def column_name(heading: str) -> str:
    """One spelling of a heading: "Validation Accuracy (%)" gives "val_acc"."""
    key = column_key(re.sub(r"\(.*\)|\[.*\]|%", "", heading[:200]) or heading).strip("_")
    return _SAME_WORD.get(key) or "_".join(_SAME_WORD.get(word, word) for word in key.split("_"))


def name_columns(header: Sequence[str]) -> tuple[list[str], list[str]]:
    """Each column's name, and a sentence for each meaning that was assumed or is unclear."""
    names = [column_name(heading) for heading in header]
    doubts: list[str] = []
    if not {"round", *STANDARD} <= set(names):  # in the kit's own logs, other columns are a user's
        doubts = _name_by_meaning(header, names)

    counts = Counter(names)
    for place, name in enumerate(names):
        if counts[name] > 1 and name in ("round", *MEASURES):
            both = [heading for heading, other in zip(header, names, strict=True) if other == name]
            raise UsageError(f"has two columns for {name}: {' and '.join(both[:2])}. Rename one.")
        if counts[name] > 1 and name:  # such as "recall (cat)" and "recall (dog)"
            names[place] = column_key(header[place])
    return names, doubts


def _name_by_meaning(header: Sequence[str], names: list[str]) -> list[str]:
    """Gives the known names that no column has yet to the columns that mean them."""
    meanings = [_meaning(heading) for heading in header]
    counter = next((name for name in COUNTERS if name in meanings), None)
    split = _split_of_bare_scores(meanings, counter)
    candidates: dict[str, list[int]] = {}
    for place, meaning in enumerate(meanings):
        name = "round" if meaning == counter else meaning
        name = f"{split}_{name}" if name in SCORES else name
        if name in ("round", *MEASURES) and name not in names:
            candidates.setdefault(name, []).append(place)

    doubts, assumed = [], []
    for name, (place, *others) in candidates.items():
        if others:
            both = f"{header[place]} and {header[others[0]]}"
            doubts.append(f"{both} could each be {name}, so neither is. Rename the one that is.")
            continue
        names[place] = name
        is_as_in_keras = split == "train" and f"val_{meanings[place]}" in meanings
        if meanings[place] in SCORES and not is_as_in_keras:
            assumed.append(f"{header[place]} is read as {name}")
    if assumed:
        way_out = "If that is wrong, start the heading with train_, val_ or test_."
        doubts.append(f"{', and '.join(assumed)}. {way_out}")
    return doubts + _unread_scores(header, names, meanings)


def _unread_scores(header: Sequence[str], names: list[str], meanings: list[str]) -> list[str]:
    """Says why a log has no accuracy or no loss, if a heading such as fedavg_acc suggests one."""
    known = {name.partition("_")[2] for name in names if name in MEASURES}
    unread = [
        heading
        for heading, name, meaning in zip(header, names, meanings, strict=True)
        if {"acc", "loss"}.difference(known).intersection(meaning.split("_"))
        and not (meaning in SCORES or meaning in MEASURES or name.partition("_")[0] in SPLITS)
    ]
    if not unread:
        return []
    return [
        f"No score is read from {', '.join(unread[:10])}. Use a heading such as val_acc or "
        "test_loss, and put several runs one below the other, with a column such as method."
    ]


def is_keras_history(header: Sequence[str]) -> bool:
    """Whether pandas saved it from `history.history`, which has no column of epochs."""
    names = {column_key(heading) for heading in header}
    pairs = {name for name in names if f"val_{name}" in names}
    others = {name for name in names - pairs if not name.startswith(("val_", "unnamed"))}
    return "loss" in pairs and others <= {"", "lr", "learning_rate"}


def _meaning(heading: str) -> str:
    """Reads "eval/sparse_categorical_accuracy", "Accuracy (val)" and "valAcc" as "val_acc"."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading[:200])
    text = re.sub(r"(?i)[(\[]\s*((train|val|test)[a-z]*)[^)\]]*[)\]]", r"_\1", text)
    text = column_name(re.sub(r"[/.:#]", "_", text))
    text = "_".join(_LOOSE_WORDS.get(word, word) for word in text.split("_"))
    for phrase, short in _LOOSE_PHRASES.items():
        text = re.sub(rf"(?<![^_])(?:{phrase})(?![^_])", short, text)
    words = [word for word in text.split("_") if word]
    splits = dict.fromkeys(word for word in words if word in SPLITS)
    return "_".join([*splits, *(word for word in words if word not in SPLITS)])


def _split_of_bare_scores(meanings: Sequence[str], counter: str | None) -> str:
    """What a plain "accuracy" or "loss" was measured on: the data that no other heading names."""
    named = {meaning.split("_")[0] for meaning in meanings if meaning in MEASURES}
    if "train" in named:
        return "val"
    return "train" if named & {"val", "test"} or counter == "epoch" else "val"
