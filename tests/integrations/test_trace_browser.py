import re

import pytest

from trio_agent import (
    ToolCall,
    clear_tool_results,
    create_agent,
    summarize_history,
    trim_history,
)
from trio_agent.integrations.trace import render_trace
from trio_agent.testing import ScriptedClient, run_seeded

from .test_trace import booking_runs, hostile_run, long_run, redact, shaped_run, slow, support_run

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
    assert "1,108" in page.inner_text("#panel")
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
    found = ["step 3", "auditor", "step 1", "check-fraud", "step 2"]  # the last was sent the result
    assert page.locator(".name").all_inner_texts() == found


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


def headings(page):
    """The title of each message of the selected step's request, with its marks."""
    return (
        page.locator(".part")
        .last.locator("h3")
        .evaluate_all(
            """(all) => all.map((it) =>
            [...it.querySelectorAll("bdi, .badge")].map((each) => each.textContent))"""
        )
    )


def test_a_step_shows_the_instructions_settings_tools_and_messages_that_it_was_sent(visit):
    page = visit(support_run)
    lane(page, "step 2").click()
    page.locator("summary", has_text="fetch-ticket").click()
    for expected in ("Check the facts before", "temperature: 0.2", "8 tools", '"type": "object"'):
        assert expected in page.inner_text("#panel")
    assert headings(page) == [
        ["1. user"],
        ["2. assistant"],
        ["3. result of fetch-ticket · step 1 · id fetch-ticket"],
    ]


@pytest.mark.parametrize(
    ("shape_history", "marks"),
    [
        (trim_history(1200), {"left out", "added"}),
        (clear_tool_results(500), {"rewritten"}),
        (summarize_history(1500), {"left out", "added"}),
        (redact, {"rewritten"}),
    ],
)
def test_each_step_shows_exactly_its_messages_and_how_they_were_shaped(visit, shape_history, marks):
    run = run_seeded(lambda: shaped_run(shape_history))

    async def scenario():
        return run

    page = visit(scenario)
    for step in run.steps:
        lane(page, f"step {step.index + 1}").click()
        shown = page.locator(".part").last.locator("section.text > pre").all_text_contents()
        calls = [[f"→ {c.name} {c.arguments}" for c in m.tool_calls] for m in step.request.messages]
        assert shown == [
            m.text + "".join(c) for m, c in zip(step.request.messages, calls, strict=True)
        ]
    assert {mark for _, *found in headings(page) for mark in found} == marks


def test_a_summary_request_has_a_lane_with_what_it_was_sent(visit):
    page = visit(lambda: shaped_run(summarize_history(1500)))
    lane(page, "summary").click()
    assert "What has been read so far." in page.text_content("#panel")
    assert "xxxx" in page.locator(".part").last.text_content()


async def paused_booking():
    return (await booking_runs())[0]


async def undone_booking():
    return (await booking_runs())[-1]


def test_a_paused_run_says_at_the_top_what_it_waits_for(visit):
    page = visit(paused_booking)
    assert page.inner_text("#waits").startswith('Waiting for approval: charge {"cents": 4900}')


def test_a_result_in_messages_names_its_call_and_step_and_shows_an_error(visit):
    page = visit(support_run)
    page.click("#tab-messages")
    [heading] = page.locator("h3", has=page.locator(".badge.failed")).all()
    assert "result of download-logs · step 2" in heading.text_content()


@pytest.mark.parametrize("scenario", [undone_booking, lambda: shaped_run(redact, 2)])
def test_the_filter_matches_every_text_of_a_lane_and_of_its_panel(visit, scenario):
    missed = visit(scenario).evaluate(
        """() => [...document.querySelectorAll(".lane")].flatMap(({ id }) => {
            const filter = document.getElementById("filter");
            const type = (text) => {
                filter.value = text;
                filter.dispatchEvent(new Event("input"));
            };
            type("");
            document.getElementById(id).click();
            const parts = `#${id} span, #panel :is(h2, dt, dd, pre, .badge, h3 bdi, summary bdi)`;
            const texts = [...document.querySelectorAll(parts)].map((it) => it.textContent);
            return [...new Set(texts)].filter((text) => {
                type(text.replaceAll("\\n", " "));
                return !document.getElementById(id);
            });
        })"""
    )
    assert missed == []


def test_clearing_the_filter_keeps_the_selection_in_view(visit):
    page = visit(lambda: long_run(60))
    page.fill("#filter", "n: 50")
    lane(page, "work").click()
    page.fill("#filter", "")
    row, scroller = (page.locator(s).bounding_box() for s in ("[aria-selected=true]", "#scroller"))
    assert scroller["y"] < row["y"] < scroller["y"] + scroller["height"] - row["height"]


@pytest.mark.parametrize("focus", ["#filter", "#tab-run", "#problems", "#splitter"])
def test_escape_goes_back_wherever_the_focus_is(visit, focus):
    page = visit(support_run)
    lane(page, "fetch-docs").dblclick()
    page.fill("#filter", "docs")
    page.press(focus, "Escape")
    assert (page.is_hidden("#reset"), page.input_value("#filter")) == (True, "")


def answering(result):
    agent = create_agent(id="agent", tools=[slow("read", 1, result)])
    return lambda: agent.run("שלום, עולם!", client=ScriptedClient(ToolCall("1", "read"), "done"))


def test_a_long_text_is_copied_whole_and_exactly(visit):
    page = visit(answering(text := "é\x1b" * 15_000))
    lane(page, "read").click()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == text


def test_the_panel_is_resized_by_dragging_and_by_keys(visit):
    page = visit(support_run)
    page.hover("#splitter")
    page.mouse.down()
    page.mouse.move(640, 400)
    page.mouse.up()
    assert page.locator("aside").bounding_box()["width"] == pytest.approx(640, abs=2)
    page.press("#splitter", "ArrowLeft")
    assert page.locator("aside").bounding_box()["width"] == pytest.approx(704, abs=2)


X_OF = """(element, character) => {
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (texts.nextNode() && !texts.currentNode.data.includes(character));
  const [range, at] = [new Range(), texts.currentNode.data.indexOf(character)];
  range.setStart(texts.currentNode, at);
  range.setEnd(texts.currentNode, at + 1);
  return range.getBoundingClientRect().x;
}"""


def test_right_to_left_text_ends_on_the_left_and_leaves_its_json_in_order(visit):
    page = visit(answering({"a": "שלום!", "b": 1}))
    lane(page, "input").click()
    for text in (page.locator("#panel pre"), lane(page, "input").locator(".hint")):
        assert text.evaluate(X_OF, "!") < text.evaluate(X_OF, "ש")
    lane(page, "read").click()
    places = [page.locator("#panel pre").last.evaluate(X_OF, each) for each in ":!ש,"]
    assert places == sorted(places)


@pytest.mark.parametrize("scenario", [support_run, paused_booking, undone_booking, hostile_run])
def test_on_a_phone_nothing_overflows_and_names_are_whole(visit, scenario):
    page = visit(scenario)
    page.set_viewport_size({"width": 390, "height": 844})
    lane(page, "step 1").click()
    beyond = """() => [...document.querySelectorAll("body *:not(.hint *, .name *)")]
        .filter((it) => it.getBoundingClientRect().right > 390.5).map((it) => it.outerHTML)"""
    cut = """() => [...document.querySelectorAll(".name")]
        .filter((it) => it.scrollWidth > it.clientWidth && it.clientWidth < 250).length"""
    assert (page.evaluate(beyond), page.evaluate(cut)) == ([], 0)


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
