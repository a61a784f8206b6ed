"""MkDocs hooks. The docs link to files all over the repository, and the site must hold those too."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
FROM_THE_TOP = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")


def _page_for(path: str) -> str:
    return f"source-{path.replace('/', '-')}.md"


def _listing(path: Path) -> str:
    if path.is_dir():
        return "\n".join(map(_listing, sorted(path.iterdir())))
    language = "json" if path.suffix == ".ipynb" else path.suffix[1:]
    return f"# {path.relative_to(ROOT)}\n\n````{language}\n{path.read_text()}````\n"


def on_files(files: Any, config: Any) -> None:
    for name, source in FROM_THE_TOP.items():
        text = re.sub(r"\]\((?!docs/|https?:|#)", "](../", (ROOT / source).read_text())
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))
    pages = files.documentation_pages()
    for path in {path for page in pages for path in OUTSIDE.findall(page.content_string)}:
        text, hidden = _listing(ROOT / path), InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _page_for(path), content=text, inclusion=hidden))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(lambda link: f"]({_page_for(link[1])})", markdown)
