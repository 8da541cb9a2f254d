"""The chart: a bar for each row, on a logarithmic scale, growing from a draw."""

import math

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 640, 125, 50, 62, 17
_TITLE = "The fastest peer's CPU time, divided by trio-agent's"
# It has a background of its own, since a page's theme need not be the one that the browser prefers.
_STYLE = """svg{--paper:#fff;--ink:#1f2328;--grid:#d1d9e0;--won:#0969da;--lost:#bc4c00}
@media(prefers-color-scheme:dark){
svg{--paper:#0d1117;--ink:#e6edf3;--grid:#3d444d;--won:#4493f8;--lost:#f0883e}}
text{font:12px system-ui,sans-serif;fill:#1f2328;fill:var(--ink)}
.paper{fill:#fff;fill:var(--paper)}.grid{stroke:#d1d9e0;stroke:var(--grid)}
.won{fill:#0969da;fill:var(--won)}.lost{fill:#bc4c00;fill:var(--lost)}
.target{stroke:#1f2328;stroke:var(--ink);stroke-width:2}"""


def draw(bars):
    """The SVG for (name, ratio, target or `None`) triples."""
    powers = [math.log2(value) for _, *values in bars for value in values if value]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    height = _TOP + _ROW * len(bars) + 10

    def x(ratio):
        return round(_LEFT + (math.log2(ratio) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT))

    def text(left, top, words, anchor="start"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{_TITLE}</title><style>{_STYLE}</style>",
        f'<rect class="paper" width="{_WIDTH}" height="{height}" rx="6"/>',
        text(12, 20, f"{_TITLE}."),
        text(12, 36, "Further right is better. A tick marks the target."),
    ]
    for ratio in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path class="grid" d="M{x(ratio)} {_TOP - 2}V{height - 8}"/>')
        parts.append(text(x(ratio), _TOP - 6, f"{ratio:g}x", "middle"))
    for number, (name, ratio, target) in enumerate(bars):
        top, (left, right) = _TOP + _ROW * number, sorted([x(1), x(ratio)])
        kind = "won" if ratio >= 1 else "lost"
        parts += [
            text(_LEFT - 8, top + 12, name, "end"),
            f'<rect class="{kind}" x="{left}" y="{top + 3}" width="{right - left}" height="11"/>',
            text(max(right, x(target or 1)) + 6, top + 12, f"{ratio:.2f}x"),
        ]
        if target:
            parts.append(f'<path class="target" d="M{x(target)} {top + 1}v15"/>')
    return "\n".join([*parts, "</svg>\n"])
