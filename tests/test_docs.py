"""Every link in the docs, and every page that the source names, leads somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCE_FOLDERS = (".github", "assistant", "cores", "envs", "fast", "plumbing", "scripts", "stored", "tests", "tools")
SOURCE_FOLDERS += ("encoders",)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """GitHub's anchors for the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def source_files():
    yield from ROOT.glob("*.py")
    for folder in SOURCE_FOLDERS:
        for file in (ROOT / folder).rglob("*"):
            is_stored = file.is_relative_to(ROOT / "tests" / "fixtures")
            if file.suffix in (".py", ".sh", ".yml") and not is_stored:
                yield file


def test_every_link_to_the_docs_leads_somewhere():
    links = [(link, page) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert ("docs/ppo.md", ROOT / "README.md") in links
    broken = [f"{page.name}: {link}" for link, page in links if not leads_somewhere(link, page)]
    for file in source_files():
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8")):
            if not leads_somewhere(link, ROOT / "README.md"):
                broken.append(f"{file.relative_to(ROOT)}: {link}")
    assert broken == []
