"""Iterate over every view of a dashboard page."""

from playwright.sync_api import expect

PAGES = ("", "runs", "beliefs", "evidence", "compare", "debate", "setup")
VIEW_CONTROL_SELECTOR = (
    '[role="tab"], [data-testid="stButtonGroup"] button, [data-testid="stPopoverButton"]'
)
SHARED_CONTROL_LABEL = "Caps"


def iterate_views(page):
    """Open each tab, view and popover of `page` in turn, and yield the labels clicked so far."""
    clicked_labels = []
    expect(page.locator('[data-testid="stHtml"]').filter(visible=True).first).to_be_attached()
    while True:
        page.wait_for_timeout(120)
        expect(page.locator('[data-test-script-state="notRunning"]')).to_be_attached()
        expect(page.get_by_test_id("stSkeleton").filter(visible=True)).to_have_count(0)
        assert page.get_by_test_id("stException").all_inner_texts() == [], clicked_labels
        yield clicked_labels
        page.keyboard.press("Escape")
        controls = page.locator(VIEW_CONTROL_SELECTOR).filter(
            visible=True, has_not_text=SHARED_CONTROL_LABEL
        )
        unvisited_controls = [
            entry
            for entry in enumerate(controls.all_inner_texts())
            if entry[1] not in clicked_labels
        ]
        if not unvisited_controls:
            return
        index, label = unvisited_controls[
            -1
        ]  # last first, to visit a view's nested controls before leaving it
        clicked_labels.append(label)
        controls.nth(index).dispatch_event("click")
