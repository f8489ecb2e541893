import pytest

import tffdp
from tffdp.cli import main
from tffdp.studies.schedules import PUBLISHED


def test_the_schedules_study(tmp_path, capsys):
    arguments = ["reproduce", "schedules", "--data", "digits", "--scale", "quick"]
    arguments += ["--out", str(tmp_path)]
    assert main(arguments) == 0
    top = {path.name for path in tmp_path.iterdir()}
    assert top == {"published", "equal-epsilon", "plots", "report.md"}
    assert {path.name for path in (tmp_path / "published").iterdir()} == set(PUBLISHED)
    assert {path.name for path in (tmp_path / "equal-epsilon").iterdir()} == set(tffdp.SCHEDULES)

    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "these are not EMNIST results" in report
    assert report in capsys.readouterr().out
    for schedule, (rounds, *_) in PUBLISHED.items():
        run = tffdp.load_run(tmp_path / "published" / schedule)
        assert (run.plan.schedule, run.plan.noise_multiplier) == (schedule, 0.95)
        assert (run.plan.rounds, run.record["rounds"], run.record["seed"]) == (15, rounds // 10, 0)
        assert f"| {schedule} | {rounds // 10} | {run.epsilon:.3f} |" in report
    for schedule in tffdp.SCHEDULES:
        run = tffdp.load_run(tmp_path / "equal-epsilon" / schedule / "seed0")
        assert (run.plan.schedule, run.epsilon) == (schedule, pytest.approx(2.99, abs=0.01))
    assert (tmp_path / "plots" / "equal-epsilon" / "overview.png").is_file()


def test_a_failed_run_leaves_no_report(tmp_path, capsys):
    (tmp_path / "published").mkdir()
    for schedule in PUBLISHED:
        (tmp_path / "published" / schedule).write_text("in the way")
    arguments = ["reproduce", "schedules", "--data", "digits", "--scale", "quick"]
    assert main([*arguments, "--out", str(tmp_path)]) == 2
    assert "flat failed: Cannot write" in capsys.readouterr().err
    assert not (tmp_path / "report.md").exists()
