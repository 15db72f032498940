"""The summary as one HTML page that needs no other file and no network."""

import base64
import html
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt

STYLE = """
body {font: 16px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em}
table {border-collapse: collapse; font-size: 14px; display: block; overflow-x: auto; margin: 1em 0}
th, td {border-bottom: 1px solid #ccc; padding: 3px 10px; text-align: left}
figure {margin: 1.5em 0} img {width: 100%} figcaption {color: #555; font-size: 14px}
"""


def page(folder: Path, captions: dict[str, dict[str, str]]) -> str:
    """The summary in a folder as HTML.

    Where the summary shows a section's first figure, the page shows all of that section's.
    `captions` has their names and captions, under the name of the first.
    """

    def embedded(name: str, text: str) -> str:
        image = base64.b64encode((folder / "figures" / f"{name}.png").read_bytes()).decode()
        caption = html.escape(text)
        return (
            f'<figure><img alt="{caption}" src="data:image/png;base64,{image}">'
            f"<figcaption><b>{name}.pdf.</b> {caption}</figcaption></figure>"
        )

    def image(_: Any, tokens: Any, at: int, *rest: Any) -> str:
        first = Path(tokens[at].attrs["src"]).stem
        return "".join(embedded(name, text) for name, text in captions.get(first, {}).items())

    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    markdown.add_render_rule("image", image)
    body = markdown.render((folder / "summary.md").read_text(encoding="utf-8"))
    head = f'<meta charset="utf-8"><title>Results</title><style>{STYLE}</style>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>\n<body>\n{body}</body></html>\n'
