"""Sphinx glue: publish the runnable copies, and point each page's buttons at them."""

import shutil
from pathlib import Path
from typing import Any

import nbformat
from book_copies import build_wheel, ready_to_run, wheel_name
from book_repository import GITHUB, built_commit, colab_url, repository_url
from sphinx.application import Sphinx
from sphinx.config import Config

ROOT = Path(__file__).resolve().parents[2]
BOOK = ROOT / "book"
FOLDER = "notebooks"  # in the site; FOLDER.zip holds the same files


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("config-inited", link_repository)
    app.connect("html-page-context", set_buttons, priority=900)  # after the theme's
    app.connect("build-finished", publish)
    return {"parallel_read_safe": True}


def link_repository(app: Sphinx, config: Config) -> None:
    # Left alone, the theme's buttons would lead to Jupyter Book's own repository.
    url = repository_url(ROOT)
    on_github = url is not None and url.startswith(GITHUB)
    config.html_context["mha_repository"] = url  # so a new URL rewrites every page
    config.html_theme_options.update(
        repository_url=url if on_github else "",
        use_repository_button=on_github,
        use_download_button=False,
        launch_buttons={},
    )


def set_buttons(
    app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any
) -> None:
    def link(text: str, icon: str, url: str, label: str) -> dict[str, str]:
        button = {"type": "link", "text": text, "tooltip": text, "label": label}
        return button | {"icon": f"fas fa-{icon}", "url": url}

    def file(path: str) -> str:
        return context["pathto"](path, 1)

    wheel = f"{FOLDER}/{wheel_name(ROOT)}"
    downloads = [
        link("All notebooks", "file-zipper", file(f"{FOLDER}.zip"), "download-all"),
        link("Package", "cube", file(wheel), "download-wheel"),
    ]
    buttons = context.setdefault("header_buttons", [])
    name = f"{page.removeprefix('book/')}.ipynb"
    if (BOOK / name).exists():
        copy = file(f"{FOLDER}/{name}")
        downloads.insert(0, link("This notebook", "code", copy, "download-notebook"))
        if colab := colab_url(context["mha_repository"], name):
            buttons.append(link("Colab", "rocket", colab, "colab"))
    menu = {"type": "group", "tooltip": "Download", "icon": "fas fa-download"}
    buttons.append(menu | {"label": "download-buttons", "buttons": downloads})


def publish(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.format != "html":
        return
    folder = Path(app.outdir) / FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    repository = app.config.html_context["mha_repository"]
    commit = built_commit(ROOT)
    for page in app.env.found_docs:
        source = Path(app.env.doc2path(page)).resolve()
        name = source.relative_to(BOOK).as_posix()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".ipynb":
            nbformat.write(ready_to_run(BOOK, name, repository, commit), folder / name)
        else:
            shutil.copy(source, folder / name)  # the notebooks link to these
    build_wheel(ROOT, folder)
    shutil.make_archive(str(folder), "zip", app.outdir, FOLDER)
