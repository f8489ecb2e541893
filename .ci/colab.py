"""Writes the repository's address into the notebooks, and adds "Open in Colab" badges.

make colab REPOSITORY=https://github.com/OWNER/NAME [BRANCH=NAME]

It needs only Python's own library, and can be run again with another address.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

KIT = Path(__file__).resolve().parents[1]
COLAB = "https://colab.research.google.com"
BADGE = f"[![Open in Colab]({COLAB}/assets/colab-badge.svg)]"
# No character that a shell or Python reads inside quotes, and no "@", which follows a password.
PLAIN_URL = re.compile(r"[a-z]+://[\w.:/~%+-]+", re.ASCII)
ON_GITHUB = re.compile(
    r"(?:(?:https?://)?(?:www\.)?github\.com/|(?:ssh://)?git@github\.com[:/])"
    r"(?P<name>[\w-]+/[\w.-]+?)(?:\.git)?/?",
    re.ASCII,
)


def main(address, branch):
    on_github = ON_GITHUB.fullmatch(address)
    if on_github:
        address = f"https://github.com/{on_github['name']}"  # Colab has no key for SSH
        files = f"{COLAB}/github/{on_github['name']}/blob/{quote(branch or current_branch())}"
    elif not PLAIN_URL.fullmatch(address) or "//github.com/" in address:
        sys.exit(
            "Give the address that the repository is cloned from, with no password or token, as "
            "in: make colab REPOSITORY=https://github.com/OWNER/NAME"
        )

    def link_to(notebook):
        return f"{files}/notebooks/{quote(notebook.name)}" if on_github else None

    notebooks = sorted((KIT / "notebooks").glob("*.ipynb"))
    for notebook in notebooks:
        edit_notebook(notebook, address, link_to(notebook))
    readme = KIT / "README.md"
    write(readme, with_badge(readme.read_text("utf-8"), link_to(notebooks[0])))
    print(f"{len(notebooks)} notebooks now clone {address}. Commit the changes, and push them.")
    if not on_github:
        print("There are no badges, since Colab opens notebooks by address only from GitHub.")


def current_branch():
    """A copy that was unpacked from a zip has none, and GitHub's default then stands in."""
    if not (KIT / ".git").exists():
        return "main"
    command = ["git", "-C", KIT, "branch", "--show-current"]
    return subprocess.check_output(command, text=True).strip() or "main"


def edit_notebook(path, address, link):
    notebook = json.loads(path.read_text("utf-8"))
    for place, cell in enumerate(notebook["cells"]):
        text = re.sub(
            '(?m)^REPOSITORY = ".*?"', f'REPOSITORY = "{address}"', "".join(cell["source"])
        )
        cell["source"] = (with_badge(text, link) if place == 0 else text).splitlines(keepends=True)
    write(path, json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")  # as Jupyter writes it


def with_badge(markdown, link):
    """The text with a badge for the link under its title, and with no earlier one."""
    title, _, rest = re.sub(rf"{re.escape(BADGE)}\(.*\)\n\n", "", markdown).partition("\n\n")
    return "\n\n".join([title, f"{BADGE}({link})", rest] if link else [title, rest])


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
