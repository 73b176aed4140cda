import pytest

from tests.book.pages import SITE
from tests.browser import serving


@pytest.fixture(scope="session")
def site_url():
    """The built site on loopback, under a sub-path as on GitHub Pages."""
    assert (SITE / "index.html").exists(), "Build the site first: make book"
    with serving(SITE.parent) as url:
        yield f"{url}/{SITE.name}"
