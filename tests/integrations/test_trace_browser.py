import re

import pytest

from trio_agent.integrations.trace import render_trace
from trio_agent.testing import run_seeded

from .test_trace import hostile_run, long_run, support_run

pytestmark = pytest.mark.server


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a scenario's trace. By the end it must have asked for nothing and logged nothing."""
    file, page, noise = tmp_path / "trace.html", browser.new_page(), []
    page.on("pageerror", lambda error: noise.append(error))
    page.on("console", lambda message: noise.append(message.text))
    page.on("request", lambda request: noise.append(request.url))

    def visit(scenario):
        file.write_text(render_trace(run_seeded(scenario)), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield visit
    page.context.close()
    assert noise == [file.as_uri()]


def lane(page, name):
    return page.locator(".lane").filter(has=page.get_by_text(name, exact=True)).first


def extent(page, name, kind):
    box = lane(page, name).locator(f".bar.{kind}").bounding_box()
    return box["x"], box["x"] + box["width"]


def test_bars_stand_where_their_times_put_them_and_a_long_pause_is_folded(visit):
    page = visit(support_run)
    docs, status = (extent(page, name, "completed") for name in ("fetch-docs", "fetch-status"))
    assert docs[0] == status[0]
    assert (docs[1] - docs[0]) / (status[1] - status[0]) == pytest.approx(0.8 / 0.5, rel=0.02)
    assert extent(page, "fetch-incidents", "queued") == pytest.approx(status, abs=1)
    assert extent(page, "download-logs", "timed_out")[0] == pytest.approx(docs[1], abs=1)
    assert lane(page, "index-repository").locator(".report").count() == 4
    paused = extent(page, "paused", "pause")
    assert paused[1] - paused[0] < 2 * (docs[1] - docs[0])
    assert "42 min" in lane(page, "paused").inner_text()


def test_messages_tokens_and_cost_are_a_click_away(visit):
    page = visit(support_run)
    assert "11,772" in page.inner_text("#totals")
    lane(page, "step 2").click()
    for expected in ("1,104", "$0.003628", "503: overloaded", "I'll look at the billing service."):
        assert expected in page.inner_text("#panel")
    lane(page, "auditor").click()
    assert "1,188" in page.inner_text("#panel")
    page.click("#tab-messages")
    assert page.locator("#panel pre").last.text_content().endswith("has been refunded.")


def test_dragging_zooms_and_the_button_goes_back(visit):
    page = visit(support_run)
    before = left, right = extent(page, "fetch-docs", "completed")
    y = lane(page, "fetch-docs").bounding_box()["y"] + 10
    page.mouse.move(left, y)
    page.mouse.down()
    page.mouse.move(right, y, steps=3)
    page.mouse.up()
    left, right = extent(page, "fetch-docs", "completed")
    assert right - left == pytest.approx(page.locator("#ticks").bounding_box()["width"], rel=0.05)
    assert lane(page, "fetch-ticket").locator(".bar").is_hidden()
    page.click("#reset")
    assert extent(page, "fetch-docs", "completed") == before


def test_the_filters_keep_matching_lanes_and_their_parents(visit):
    page = visit(support_run)
    page.check("#problems")
    assert page.locator(".name").all_inner_texts() == ["step 2", "download-logs"]
    page.uncheck("#problems")
    page.fill("#filter", "RISK")
    assert page.locator(".name").all_inner_texts() == ["step 3", "auditor", "step 1", "check-fraud"]


def test_hostile_content_stays_text_wherever_it_is_shown(visit):
    page = visit(hostile_run)
    for target in [*page.locator(".lane").all(), *page.locator("nav button").all()]:
        target.click()
        assert "<img src=x onerror=" in page.text_content("#panel")
        assert not re.search("[\u202e\x1b\x00]", page.inner_text("body"))
        assert page.locator("img, b").count() == 0
    assert page.locator("script").count() == 2
    assert page.title() == "<b>agent</b> · trace"


def test_a_thousand_steps_draw_only_the_rows_in_sight_and_the_last_can_be_reached(visit):
    page = visit(long_run)
    assert "2,997" in page.inner_text("#totals")
    page.eval_on_selector("#scroller", "it => it.scrollTop = it.scrollHeight / 2")
    lane(page, "step 500").click()
    width = "() => document.querySelector('[aria-selected=true] .bar').offsetWidth"
    assert page.evaluate(width) > 8, "the scale follows the lanes in sight"
    page.keyboard.press("End")
    assert "the end" in page.inner_text("#panel")
    page.keyboard.press("Enter")
    left, right = extent(page, "step 1000", "replied")
    assert right - left > 300
    assert page.locator(".lane").count() < 400


CONTRASTS = """() => {
  const context = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const luminance = (colours) => {
    for (const colour of colours) { context.fillStyle = colour; context.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((v) => (v /= 255) <= 0.04045
      ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (it) =>
    it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
  return [...document.querySelectorAll("body :not(script, noscript, :disabled)")]
    .filter((it) => it.firstChild?.nodeType === Node.TEXT_NODE && it.firstChild.data.trim())
    .map((it) => {
      const [text, ground] = [luminance([getComputedStyle(it).color]), luminance(behind(it))];
      return [Math.max(text, ground) / Math.min(text, ground), ground, it.textContent];
    });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks_for(visit, scheme):
    page = visit(support_run)
    page.emulate_media(color_scheme=scheme)
    lane(page, "download-logs").click()
    found = page.evaluate(CONTRASTS)
    assert {ground > 0.5 for _, ground, _ in found} == {scheme == "light"}
    assert [(text, ratio) for ratio, _, text in found if ratio < 4.5] == []
