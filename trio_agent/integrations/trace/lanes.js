// The lanes: drawing, zooming, filtering and selecting.
// Rows are made a page at a time, as they come near the screen.

const ROWS_IN_PAGE = 50;
const PROBLEMS = ["failed", "timed_out", "cancelled", "rejected", "abandoned", "interrupted"];
const PLAIN_STATUSES = ["", "completed", "replied"];

const lanes = [];
(function flatten(children, parent) {
  for (const lane of children) {
    Object.assign(lane, { parent, depth: parent ? parent.depth + 1 : 0, index: lanes.length });
    lane.start = lane.spans[0]?.start ?? parent?.end ?? run.end;
    lane.end = lane.spans.at(-1)?.end ?? lane.start;
    const kinds = [lane.status, ...lane.spans.map((span) => span.kind)];
    lane.troubled = kinds.some((kind) => PROBLEMS.includes(kind)) || lane.tag.startsWith("undo");
    lanes.push(lane);
    flatten(lane.children, lane);
  }
})(run.lanes, null);

let shown = lanes;
let selected = null;

const rowHeight = () => parseFloat(getComputedStyle(byId("chart")).getPropertyValue("--row"));

/** How long the lane took. For a call, that leaves out the time that it spent waiting. */
function timeTaken(lane) {
  const ignored = lane.kind === "call" ? ["queued", "waiting"] : [];
  const spans = lane.spans.filter((span) => !ignored.includes(span.kind));
  return spans.reduce((sum, span) => sum + span.end - span.start, 0);
}

/** A call's input loses its punctuation here, to show more in less room. The panel has it exactly. */
function drawHint({ kind, hint }) {
  if (kind !== "call" && kind !== "wait") return make("span", "hint", hint);
  const plain = (json) => json.replace(/^{|}$|"/g, "").replace(/([:,]) */g, "$1 ");
  const parts = hint.split(JSON_STRING).map((part, n) => (n % 2 ? make("bdi", "", part) : plain(part)));
  return make("span", "hint", parts);
}

function drawBadges({ status, tag, troubled }) {
  return [
    ...(PLAIN_STATUSES.includes(status) ? [] : [badge(status)]),
    ...(tag ? [badge(troubled ? "timed_out" : "agent", tag)] : []),
  ];
}

function drawLabel(lane) {
  const badges = drawBadges(lane).slice(0, 1);
  const label = make("div", "label", make("span", "name", lane.name), drawHint(lane), badges);
  label.style.setProperty("--depth", lane.depth);
  return label;
}

function drawTrack(lane) {
  const track = make("div", `track ${lane.status}`);
  for (const { kind, start, end } of lane.spans) {
    const bar = position(make("div", `bar ${kind}`), start, kind === "moment" ? undefined : end);
    bar.title = kind === "moment" ? clockTime(start, 3) : `${word(kind)}, ${duration(end - start)}`;
    track.append(bar);
  }
  const roomy = share(lane.end) - share(lane.start) > 0.01;
  let previous = -Infinity;
  for (const [time] of lane.progress) {
    const at = share(time);
    if (at < 0 || at > 1 || at - previous < 0.01 || !roomy) continue; // the panel lists them all
    previous = at;
    track.append(position(make("div", "report"), time));
  }
  if (timeTaken(lane) && share(lane.end) >= 0 && share(lane.start) <= 1) {
    const took = make("span", "took", duration(timeTaken(lane)));
    took.style.left = percent(share(lane.end));
    track.append(took);
  }
  return track;
}

function drawRow(lane) {
  const className = `lane ${lane.kind}-lane ${lane.depth ? "" : "top"}`;
  const row = make("div", className, drawLabel(lane), drawTrack(lane));
  row.id = `lane-${lane.index}`;
  row.setAttribute("role", "option");
  row.setAttribute("aria-selected", lane === selected);
  return row;
}

function fill(page) {
  const first = Number(page.dataset.first);
  if (!page.firstChild) page.append(...shown.slice(first, first + ROWS_IN_PAGE).map(drawRow));
}

const approach = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && fill(entry.target)),
  { root: byId("scroller"), rootMargin: "1000px" },
);

function drawLanes() {
  approach.disconnect();
  const pages = document.createDocumentFragment();
  const top = byId("scroller").scrollTop / rowHeight();
  for (let first = 0; first < shown.length; first += ROWS_IN_PAGE) {
    const page = make("div");
    page.dataset.first = first;
    page.style.height = `calc(${Math.min(ROWS_IN_PAGE, shown.length - first)} * var(--row))`;
    if (Math.abs(first - top) <= ROWS_IN_PAGE) fill(page);
    approach.observe(page);
    pages.append(page);
  }
  byId("lanes").replaceChildren(shown.length ? pages : make("p", "empty", "No lane matches."));
}

// Zooming

function setView(from, to) {
  view = from === undefined ? whole : [from, Math.max(to, from + 1e-5)];
  byId("reset").hidden = view === whole;
  byId("advice").hidden = view !== whole;
  drawAxis();
  drawLanes();
}

/** The stretch of the scale that holds `some` lanes, with a margin. */
function around(some) {
  const from = place(some.reduce((earliest, lane) => Math.min(earliest, lane.start), Infinity));
  const to = place(some.reduce((latest, lane) => Math.max(latest, lane.end), 0));
  const margin = (to - from) * 0.03 || whole[1] * 0.01;
  return [Math.max(from - margin, 0), to + margin];
}

/** With no arguments, this shows the whole run. */
function zoom(from, to) {
  byId("follow").checked = false;
  setView(from, to);
}

const zoomToLane = (lane) => zoom(...around([lane, ...lane.children]));

function follow() {
  const { scrollTop, clientHeight } = byId("scroller");
  const inSight = shown.slice(scrollTop / rowHeight(), (scrollTop + clientHeight) / rowHeight());
  if (byId("follow").checked && inSight.length) setView(...around(inSight));
}

// Filtering and selecting

function laneShows(lane, wanted) {
  lane.rowText ??= searchable(
    [lane.name, drawHint(lane).textContent, drawBadges(lane).map((each) => each.textContent)],
    [timeTaken(lane) ? duration(timeTaken(lane)) : "", lane.hint],
  );
  return lane.rowText.includes(wanted) || panelShows(lane, wanted);
}

function filter() {
  const wanted = searchable(byId("filter").value).trim();
  const kept = new Set();
  for (const lane of lanes) {
    if (byId("problems").checked && !lane.troubled) continue;
    if (wanted && !laneShows(lane, wanted)) continue;
    for (let each = lane; each; each = each.parent) kept.add(each);
  }
  shown = lanes.filter((lane) => kept.has(lane));
  byId("scroller").scrollTop = 0;
  drawLanes();
  if (kept.has(selected)) rowOf(selected).scrollIntoView({ block: "center" });
  follow();
}

/** The row of a lane that is shown. It is drawn if need be. */
function rowOf(lane) {
  fill(byId("lanes").children[Math.floor(shown.indexOf(lane) / ROWS_IN_PAGE)]);
  return byId(`lane-${lane.index}`);
}

function showSelected() {
  const lane = selected;
  const completed = lane.status === "completed" ? [badge(lane.status)] : [];
  showLane(lane, [...completed, ...drawBadges(lane)], () => zoomToLane(lane));
}

function select(lane) {
  byId(`lane-${selected?.index}`)?.setAttribute("aria-selected", false);
  selected = lane;
  const row = rowOf(lane);
  row.setAttribute("aria-selected", true);
  row.scrollIntoView({ block: "nearest" });
  byId("lanes").setAttribute("aria-activedescendant", row.id);
  byId("tab-lane").disabled = false;
  showSelected();
}
