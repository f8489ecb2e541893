"""Lays the report's HTML out as a PDF, in matplotlib's own fonts, which have Greek letters."""

import base64
import io
import re
from collections.abc import Iterator
from xml.etree import ElementTree

import numpy as np
from matplotlib import font_manager
from reportlab import platypus, rl_config
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics, ttfonts

_SIZES = {"h1": 17, "h2": 13, "h3": 9.5, "h4": 8.5, "p": 8.5, "li": 8.5, "th": 6.5, "td": 6.5}
_WIDTH, _HEIGHT = 487, 730  # points: an A4 page less its margins
_RULES = [("LINEBELOW", (0, 0), (-1, -1), 0.3, "#cccccc"), ("VALIGN", (0, 0), (-1, -1), "TOP")]
_RULES += [(f"{side}PADDING", (0, 0), (-1, -1), 1.5) for side in ("LEFT", "RIGHT", "TOP", "BOTTOM")]

rl_config.useA85 = False  # spelling the pictures in ASCII is slow, and makes the file larger


def as_pdf(title: str, body: str) -> bytes:
    for weight in ("normal", "bold"):
        file = font_manager.findfont(f"DejaVu Sans:weight={weight}")
        pdfmetrics.registerFont(ttfonts.TTFont(weight, str(file)))
    pdfmetrics.registerFontFamily("normal", bold="bold")
    root = ElementTree.fromstring(re.sub(r"[\0-\x1f]", " ", body))  # XML has no control characters
    margins = {f"{side}Margin": 48 for side in ("left", "right", "top", "bottom")}
    document = platypus.SimpleDocTemplate(pdf := io.BytesIO(), title=title, invariant=1, **margins)
    document.build(list(_flowables(root)))
    return pdf.getvalue()


def _flowables(element: ElementTree.Element) -> Iterator[platypus.Flowable]:
    if element.tag == "img":
        png = base64.b64decode(element.attrib["src"].partition(",")[2])
        yield platypus.Image(io.BytesIO(png), 345, _HEIGHT, kind="proportional")
        yield platypus.Spacer(0, 10)
    elif element.tag == "table":
        rows = list(element.iter("tr"))
        lengths = np.max([[min(len(cell.text or ""), 70) + 2 for cell in row] for row in rows], 0)
        widths = lengths * min(5.2, _WIDTH / lengths.sum())
        cells = [list(map(_paragraph, row)) for row in rows]
        layout = {"repeatRows": 1, "splitInRow": 1, "hAlign": "LEFT", "spaceAfter": 10}
        yield platypus.Table(cells, widths.tolist(), style=_RULES, **layout)
    elif element.tag in _SIZES:
        yield _paragraph(element)
    else:
        yield from (flowable for child in element for flowable in _flowables(child))


def _paragraph(element: ElementTree.Element) -> platypus.Paragraph:
    tag, size = element.tag, _SIZES[element.tag]
    style = ParagraphStyle(tag, fontName="bold" if "h" in tag else "normal", fontSize=size)
    style.leading, style.spaceAfter, style.spaceBefore = 1.35 * size, 3, size * (tag[0] == "h")
    style.leftIndent, style.bulletText = (11, "•") if tag == "li" else (0, None)
    return platypus.Paragraph(ElementTree.tostring(element, "unicode"), style)
