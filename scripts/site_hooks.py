"""A hook for MkDocs. The site has only docs/, so a link to another file of the repository shows that file's path."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELATIVE_LINK = re.compile(r"\[([^\[\]]+)\]\((\.\./[^)#]+)[^)]*\)")


def on_page_markdown(markdown, page, **_):
    def shown(link):
        text, target = link[1], (Path(page.file.abs_src_path).parent / link[2]).resolve()
        if ROOT / "docs" in target.parents or not target.exists():  # MkDocs reports a broken one
            return link[0]
        path = f"`{target.relative_to(ROOT).as_posix()}`"
        return text if text == path else f"{text} ({path})"

    return RELATIVE_LINK.sub(shown, markdown)
