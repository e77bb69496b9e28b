"""A headless Chromium, for tests of the status page."""

import contextlib
import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="it needs Chromium")


@contextlib.contextmanager
def open_page(url):
    """A browser that reaches only loopback. The page must ask for nothing else, and raise no error."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
        with playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
            page, problems = browser.new_page(), []
            page.on("pageerror", problems.append)
            page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
            page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
            page.goto(url)
            yield page
            assert not problems
