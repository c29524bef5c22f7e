"""MkDocs hooks that put the examples, the changelog and the contributors' guide in the site.

Those files lie outside docs/. Links to and from them are written to work in the repository, and
are changed here to work in the site.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {name: (ROOT / name).read_text() for name in ("CHANGELOG.md", "CONTRIBUTING.md")}
    for script in sorted(ROOT.glob("examples/*.py")):
        text = f"# {script.name}\n\n```python\n{script.read_text()}```\n"
        pages[f"examples/{script.stem}.md"] = text
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown, page, **_):
    if page.file.generated_by:
        page.meta["search"] = {"boost": 0.3}  # A search finds the manual's own pages first.
    markdown = re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
    return re.sub(r"\]\((?:\.\./|docs/)", "](", markdown)
