"""Noise schedules on federated EMNIST: a thesis that extends TFF's tutorial on privacy."""

import warnings
from pathlib import Path

import tffdp

DATA = "emnist"
# The rounds, test accuracy, test loss and ε of each published run.
PUBLISHED = {
    "flat": (135, 0.8126, 0.5950, 3.282),
    "step5_low_to_high": (80, 0.7721, 0.7806, 2.441),
    "step5_high_to_low": (140, 0.7850, 0.7040, 2.411),
}
SEEDS = {"quick": 1, "standard": 3, "paper": 3}


def run(out: Path, source: str, scale: str, engine: str) -> str:
    data = tffdp.load(source)
    shrink = 10 if scale == "quick" else 1
    table = [
        "| Run | Rounds | ε | Published ε | Test accuracy | Published | Test loss | Published |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
    ]
    for schedule, (rounds, accuracy, loss, epsilon) in PUBLISHED.items():
        plan = tffdp.Plan(
            clients=len(data.train),
            cohort=min(95, len(data.train)),
            noise_multiplier=0.95,
            rounds=150 // shrink,
            schedule=schedule,
        )
        folder = out / "published" / schedule
        ours = tffdp.train(
            data, plan, stop_after=rounds // shrink, seed=0, engine=engine, out=folder
        )
        table.append(
            f"| {schedule} | {rounds // shrink} | {ours.epsilon:.3f} | {epsilon} | "
            f"{ours.test_acc:.4f} | {accuracy:.4f} | {ours.test_loss:.4f} | {loss:.4f} |"
        )

    cohort = tffdp.calibrate(data, epsilon=3, rounds=100 // shrink).cohort
    for schedule in tffdp.SCHEDULES:
        plan = tffdp.calibrate(
            data, epsilon=3, rounds=100 // shrink, cohort=cohort, schedule=schedule
        )
        for seed in range(SEEDS[scale]):
            folder = out / "equal-epsilon" / schedule / f"seed{seed}"
            tffdp.train(data, plan, seed=seed, engine=engine, out=folder)

    with warnings.catch_warnings(action="ignore"):  # the report says that their ε differ
        tffdp.compare(out / "published").save(out / "plots" / "published")
    equal = tffdp.compare(out / "equal-epsilon")
    equal.save(out / "plots" / "equal-epsilon")
    stand_in = f"**{data.name} stands in for federated EMNIST: these are not EMNIST results.**"
    return "\n\n".join(
        [
            f"# Noise schedules on {data.name}, {len(data.train):,} clients ({scale} scale)",
            *([stand_in] if data.name != DATA else []),
            *data.caveats,
            "## The published runs",
            "The published figures are on EMNIST. These runs differ in ε and in length and have "
            "one seed each, so they do not rank the schedules.",
            "\n".join(table),
            f"## All six schedules at ε = 3, with a cohort of {cohort}",
            equal.to_markdown(),
        ]
    )
