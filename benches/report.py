"""The results, as a Markdown table and as a chart."""

from html import escape

from timing import Case, Side

FIGURES = ["wall s", "CPU s", "peak MB", "size MB"]
HEADER = f"| case | side | runs | {' | ratio | '.join(FIGURES)} | ratio |\n{'|---' * 11}|"
LABEL_WIDTH, BAR_WIDTH, LINE = 275, 400, 20


def medians(side: Side) -> list[float]:
    return [
        side.median(lambda run: run.wall),
        side.median(lambda run: run.cpu),
        side.median(lambda run: run.memory / 1e6),
        side.median(lambda run: run.size / 1e6),
    ]


def short(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}" if number else ""


def rows(case: Case) -> str:
    """A ratio is the side's median over imgbuild's."""
    lines = []
    for side in case.sides:
        is_first = side is case.sides[0]
        cells = [case.title if is_first else "", side.name, str(len(side.runs))]
        for figure, ours in zip(medians(side), medians(case.sides[0]), strict=True):
            cells += [short(figure), short(figure / ours) if ours and not is_first else ""]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(cases: list[Case]) -> str:
    """Draws the wall times. Each case has a scale of its own."""
    shapes, y = [], 0

    def write(x: float, text: str, weight: str = "normal") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{escape(text)}</text>')

    for case in (case for case in cases if len(case.sides) > 1):
        y += LINE + 8
        write(10, case.title, "bold")
        walls = [medians(side)[0] for side in case.sides]
        for side, wall in zip(case.sides, walls, strict=True):
            y += LINE
            width = max(1, BAR_WIDTH * wall / max(walls))
            colour = "#0969da" if side is case.sides[0] else "#afb8c1"
            place = f'x="{LABEL_WIDTH}" y="{y - 12}" width="{width:.0f}" height="15"'
            shapes.append(f'<rect {place} fill="{colour}"/>')
            write(20, side.name)
            write(LABEL_WIDTH + width + 6, f"{short(wall)} s")
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 70}" height="{y + LINE}"'
    root = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([root, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
