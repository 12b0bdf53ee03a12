"""Browser test of visitor isolation in demo mode."""

import re

from playwright.sync_api import expect

from tests.support.views import PAGES, iterate_views

VERDICT = "Step 3 committed this run"


def test_a_visitors_work_is_private_and_no_page_offers_file_access(
    dashboard, page, browser, tmp_path
):
    url = dashboard("--demo", env={"TMPDIR": str(tmp_path)})
    page.goto(url)
    page.get_by_role("button", name="Find the cause").click()
    expect(page.get_by_text(VERDICT)).to_be_visible()
    page.reload()
    expect(page.get_by_text(VERDICT)).to_be_visible()

    with browser.new_context() as other_context:
        (other_page := other_context.new_page()).goto(page.url)
        expect(other_page.get_by_text("A customer threatens to leave")).to_be_visible()
        expect(other_page.get_by_text(VERDICT)).to_have_count(0)

    for name in PAGES[1:]:
        page.get_by_role("link", name=name.title()).first.click()
        page.wait_for_url(f"**/{name}**")
        next(iterate_views(page))
        expect(page.get_by_role("button", name=re.compile(r"\bLoad\b"))).to_have_count(0)
        expect(page.locator("input[type=file]")).to_have_count(0)
        assert str(tmp_path) not in page.locator("body").inner_text()
