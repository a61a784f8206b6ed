"""Small tables for notebooks."""

from collections.abc import Iterable
from html import escape

from batchwire._core.text import printable

_LEFT = 'style="text-align: left"'


def table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(
        f"<tr><th {_LEFT}>{escape(printable(name))}</th><td {_LEFT}>{escape(printable(text))}</td></tr>"
        for name, text in rows
    )
    # The classes keep Jupyter from taking dollar signs for formulas.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(printable(title))}</b>'
        f"<table>{cells}</table></div>"
    )
