from pathlib import Path

import pypdfium2
import pytest

import tffdp
from tffdp.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:These runs differ")


def text_of(pdf):
    """The text with no white space, once each line is known to lie within its page."""
    text = ""
    for page in pypdfium2.PdfDocument(pdf):
        words = page.get_textpage()
        assert all(words.get_rect(i)[2] < page.get_width() - 40 for i in range(words.count_rects()))
        text += words.get_text_range()
    return "".join(text.split())


def test_both_files_hold_the_results_settings_and_statements(runs, odd_name, page):
    report = tffdp.report(runs)
    expected = [odd_name, "0.8333", "ε = 3.2764, δ = 1e-05", "stop_after: 135", "server_momentum"]
    expected += ["do not rank methods", "This run has a known seed.", "and not this report"]

    page.asked_for.clear()
    page.goto(report.html.absolute().as_uri())
    shown, printed = page.inner_text("body"), text_of(report.pdf)
    assert [each for each in expected if each not in shown] == []
    assert [each for each in expected if each.replace(" ", "") not in printed] == []
    assert [url for url in page.asked_for if not url.startswith("data:")] == [page.url]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 10 and min(widths) > 900
    objects = [each for sheet in pypdfium2.PdfDocument(report.pdf) for each in sheet.get_objects()]
    assert sum(isinstance(each, pypdfium2.PdfImage) for each in objects) == len(widths)
    assert "<img" not in report._repr_html_()  # a notebook gets the page inside a frame


def test_a_phone_keeps_names_in_view_and_figures_on_one_line(page):
    for seed in range(2):
        log = f"round,test_acc,test_loss,test_f1,test_roc_auc\n1,0.{seed + 1},1,0.5,0.5\n"
        Path(f"a_rather_long_name_for_a_method_seed{seed}.csv").write_text(log)
    Path("broken.csv").write_text("round,val_acc\n1,high\n")
    with pytest.warns(UserWarning, match="broken.csv"):
        report = tffdp.report(".")
    assert "Leftoutbroken.csv" in text_of(report.pdf)

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(report.html.absolute().as_uri())
    assert "Left out broken.csv" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    table = page.locator(".table").nth(1)
    assert table.evaluate("box => (box.scrollLeft = 1000, box.scrollLeft)") > 0
    name, last = (table.get_by_role("cell").nth(place).bounding_box() for place in (0, -1))
    assert 0 <= name["x"] < name["x"] + name["width"] <= last["x"] < 390 - last["width"]
    lines = """cell => {
        const range = new Range()
        range.selectNodeContents(cell)
        return range.getClientRects().length
    }"""
    assert table.get_by_text("0.1500 ± 0.0707").evaluate(lines) == 1


@pytest.mark.parametrize(("media", "width"), [("screen", 1280), ("print", 718)])
def test_the_table_of_groups_is_whole_on_a_laptop_and_on_a4(media, width, page):
    log = "round,epsilon,val_acc,val_loss,test_acc,test_loss\n1,1,0.1,1,0.1,1\n2,2,0.{},1,0.2,1\n"
    for seed in 0, 1:
        Path(f"exponential_decay_seed{seed}.csv").write_text(log.format(seed + 2))
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    page.goto(tffdp.report(".").html.absolute().as_uri())
    hidden = page.locator(".table").evaluate_all(
        "all => all.map(t => t.scrollWidth - t.clientWidth)"
    )
    page.emulate_media(media="screen")
    assert len(hidden) > 1 and not any(hidden) and "0.2500 ± 0.0707" in page.inner_text("body")


def test_a_wide_table_breaks_no_number_in_the_pdf():
    names = [f"test_score_with_a_long_name_{k}" for k in range(6)]
    figures = [f"{k + 1}2345.6789" for k in range(6)]
    Path("log.csv").write_text(f"round,sigma,{','.join(names)}\n1,1,{','.join(figures)}\n")
    pdf = tffdp.report("log.csv").pdf
    words = pypdfium2.PdfDocument(pdf)[0].get_textpage().get_text_range().split()
    assert set(names + figures) < set(words) and text_of(pdf)


def test_a_conditional_epsilon_and_a_statements_markup(conditional_run):
    report = tffdp.report(conditional_run)
    page, printed = report.html.read_text(encoding="utf-8"), text_of(report.pdf)
    assert "2.001*" in page and "2.001*" in printed
    assert "ε is conditional" in page and "&lt;the&gt; ward names" in page
    assert "εisconditional" in printed and "<the>wardnames" in printed
    assert "<p>It is <strong>private</strong>.</p>\n<h4>Not covered</h4>" in page
    assert "<li><code>a&lt;b</code></li>\n<li>&lt;script&gt;x" in page
    assert "![picture](p.png) [link](l.html)</li>" in page
    assert "<script>x</script>![picture](p.png)" in printed


def test_many_bare_logs_with_long_names():
    names = [f"run{k}-{'long' * 30}" for k in range(13)]
    for name in names:
        Path(f"{name}.csv").write_text("round,train_loss,sigma\n1,2,1\n2,1,1\n")
    assert not main(f"report . --out here --label {names[0]}=ε-first".split())
    printed = text_of("here/report.pdf")
    assert "ε-first" in printed and names[-1] in printed and names[0] not in printed
    assert "Thereisnoprivacystatement" in printed and "differentiallyprivate" not in printed


def test_only_an_earlier_report_is_replaced(capsys):
    Path("log.csv").write_text("round,sigma\n1,1\n")
    tffdp.report("log.csv")
    report = tffdp.report("log.csv", labels=["again"])
    assert "Report on again" in report.html.read_text(encoding="utf-8")
    report.pdf.write_text("my thesis")
    assert main(["report", "log.csv"]) == 2
    assert "report.pdf was not written" in capsys.readouterr().err
    assert report.pdf.read_text() == "my thesis"
    with pytest.raises(tffdp.UsageError, match="Cannot write"):
        tffdp.report("log.csv", out="log.csv")
