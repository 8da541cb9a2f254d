"use strict";
// Run content reaches the document through `make` alone, which only ever creates text nodes.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

const ROW_HEIGHT = 26;
const ROWS_IN_PAGE = 50;
const MANY_LANES = 150; // past this, the whole run's scale leaves nothing to see
const SHORT_TEXT = 20000;
const UNSEEN = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const PROBLEMS = ["failed", "timed_out", "cancelled", "rejected", "abandoned", "interrupted"];
const WORDS = { replied: "model", backoff: "wait to retry", paused: "ran until the pause" };

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  const spell = (unseen) => "\\u" + unseen.charCodeAt(0).toString(16).padStart(4, "0");
  for (const child of children) {
    element.append(typeof child === "string" ? child.replace(UNSEEN, spell) : child);
  }
  return element;
}

const word = (kind) => WORDS[kind] ?? kind.replaceAll("_", " ");
const badge = (status) => make("span", `badge ${status}`, word(status));
const count = (number) => number.toLocaleString("en");

function duration(seconds) {
  if (seconds < 0.9995) return `${+(seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3)} ms`;
  if (seconds < 60) return `${+seconds.toPrecision(3)} s`;
  const pair = (total, size, large, small) =>
    `${Math.floor(total / size)} ${large}` + (total % size ? ` ${total % size} ${small}` : "");
  if (seconds < 3600) return pair(Math.round(seconds), 60, "min", "s");
  if (seconds < 172800) return pair(Math.round(seconds / 60), 60, "h", "min");
  return pair(Math.round(seconds / 3600), 24, "d", "h");
}

function clockTime(seconds, digits) {
  const scale = 10 ** digits;
  seconds = Math.round(seconds * scale) / scale;
  if (seconds < 60) return `${seconds.toFixed(digits)} s`;
  const rest = (seconds % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

// Lanes

const lanes = [];
(function flatten(children, parent) {
  for (const lane of children) {
    Object.assign(lane, { parent, depth: parent ? parent.depth + 1 : 0, index: lanes.length });
    lane.start = lane.spans[0]?.start ?? parent.end;
    lane.end = lane.spans.at(-1)?.end ?? parent.end;
    lane.troubled = [lane.status, ...lane.spans.map((span) => span.kind)].some((kind) => PROBLEMS.includes(kind));
    lanes.push(lane);
    flatten(lane.children, lane);
  }
})(run.lanes, null);

function workTime(lane) {
  const waits = lane.kind === "call" ? ["queued", "waiting"] : [];
  return lane.spans.reduce((sum, span) => sum + (waits.includes(span.kind) ? 0 : span.end - span.start), 0);
}

// The scale. A long pause is folded, or a night's wait for an approval would leave no room.

const pauses = lanes.filter((lane) => lane.kind === "pause").map(({ start, end }) => ({ start, end }));
const pausedTime = pauses.reduce((sum, pause) => sum + pause.end - pause.start, 0);
const workingTime = Math.max(run.end - pausedTime, 1e-6);
const longestPause = workingTime * Math.min(0.12, 0.4 / pauses.length);
let hidden = 0;
for (const pause of pauses) {
  pause.from = pause.start - hidden;
  pause.to = pause.from + Math.min(pause.end - pause.start, longestPause);
  pause.folded = pause.end - pause.start > longestPause;
  hidden = pause.end - pause.to;
}

function lastPause(test) {
  let [low, high] = [0, pauses.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(pauses[middle])) low = middle + 1;
    else high = middle;
  }
  return pauses[low - 1];
}

function place(time) {
  const pause = lastPause(({ start }) => start < time);
  if (!pause) return time;
  if (time >= pause.end) return pause.to + time - pause.end;
  return pause.from + ((time - pause.start) / (pause.end - pause.start)) * (pause.to - pause.from);
}

const whole = [0, Math.max(place(run.end), 1e-6)];
let view = whole;
const share = (time) => (place(time) - view[0]) / (view[1] - view[0]);
const percent = (fraction) => `${Math.min(Math.max(fraction, 0), 1) * 100}%`;

function position(element, start, end) {
  const [left, right] = [share(start), share(end ?? start)];
  element.hidden = right < -1e-9 || left > 1 + 1e-9;
  element.style.left = percent(left);
  if (end !== undefined) element.style.right = percent(1 - right);
  return element;
}

function drawAxis() {
  const width = Math.max(byId("ticks").clientWidth, 100);
  const rough = ((view[1] - view[0]) * 80) / width;
  const power = 10 ** Math.floor(Math.log10(rough));
  const steps = rough > 10 && rough < 3600 ? [15, 30, 60, 120, 300, 600, 1800, 3600] : [1, 2, 5, 10].map((n) => n * power);
  const step = steps.find((each) => each >= rough);
  const digits = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
  const ticks = make("div");
  const backdrop = make("div");
  let [start, previous] = [0, -Infinity];
  for (const pause of [...pauses.filter((each) => each.folded), null]) {
    const offset = start - place(start);
    const last = Math.min(pause?.start ?? run.end, view[1] + offset);
    const first = Math.ceil(Math.max(start, view[0] + offset) / step);
    for (let n = 0; n < 100 && (first + n) * step <= last; n++) {
      const time = (first + n) * step;
      if ((share(time) - previous) * width < 70) continue;
      if (pause && (share(pause.start) - share(time)) * width < 16) continue;
      previous = share(time);
      ticks.append(position(make("span", "", clockTime(time, digits)), time));
      backdrop.append(position(make("div", "rule"), time));
    }
    if (!pause) break;
    start = pause.end;
    const middle = (pause.start + pause.end) / 2;
    if ((share(pause.end) - share(pause.start)) * width > 44) {
      ticks.append(position(make("span", "fold", duration(pause.end - pause.start)), middle));
      previous = share(middle);
    }
  }
  for (const { start, end, folded } of pauses) {
    const wide = (share(end) - share(start)) * width > 8;
    backdrop.append(position(make("div", folded && wide ? "band folded" : "band"), start, end));
  }
  byId("ticks").replaceChildren(...ticks.children);
  byId("backdrop").replaceChildren(...backdrop.children);
}

// Rows. They are made a page at a time, as they come near the screen.

let shown = lanes;
let selected = null;

// A call's input loses its punctuation here, to show more in less room. The panel has it exactly.
const hint = ({ kind, hint }) =>
  kind === "call" ? hint.replace(/"(\w+)":\s*/g, "$1: ").replace(/^{|}$|"/g, "").replace(/,(?=\w+: )/g, ", ") : hint;

function drawRow(lane) {
  const label = make("div", "label", make("span", "name", lane.name), make("span", "hint", hint(lane)));
  label.style.setProperty("--depth", lane.depth);
  const attempts = lane.spans.filter(({ kind }) => !["backoff", "queued", "waiting", "paused"].includes(kind));
  if (!["", "completed", "replied"].includes(lane.status)) label.append(badge(lane.status));
  else if (lane.troubled) label.append(make("span", "badge timed_out", `${attempts.length} attempts`));
  else if (lane.kind === "call" && lane.children.length) label.append(make("span", "badge agent", "sub-agent"));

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
  if (workTime(lane) && share(lane.end) >= 0 && share(lane.start) <= 1) {
    const took = make("span", "took", duration(workTime(lane)));
    took.style.left = percent(share(lane.end));
    track.append(took);
  }
  const row = make("div", `lane ${lane.kind}-lane ${lane.depth ? "" : "top"}`, label, track);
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
  const top = byId("scroller").scrollTop / ROW_HEIGHT;
  for (let first = 0; first < shown.length; first += ROWS_IN_PAGE) {
    const page = make("div");
    page.dataset.first = first;
    page.style.height = `${Math.min(ROWS_IN_PAGE, shown.length - first) * ROW_HEIGHT}px`;
    if (Math.abs(first - top) <= ROWS_IN_PAGE) fill(page);
    approach.observe(page);
    pages.append(page);
  }
  byId("lanes").replaceChildren(shown.length ? pages : make("p", "empty", "No lane matches."));
}

function setView(from, to) {
  view = from === undefined ? whole : [from, Math.max(to, from + 1e-5)];
  byId("reset").hidden = view === whole;
  byId("advice").hidden = view !== whole;
  drawAxis();
  drawLanes();
}

function around(some) {
  const from = place(some.reduce((earliest, lane) => Math.min(earliest, lane.start), Infinity));
  const to = place(some.reduce((latest, lane) => Math.max(latest, lane.end), 0));
  const margin = (to - from) * 0.03 || whole[1] * 0.01;
  return [Math.max(from - margin, 0), to + margin];
}

function zoom(from, to) {
  byId("follow").checked = false;
  setView(from, to);
}

const zoomToLane = (lane) => zoom(...around([lane, ...lane.children]));

function follow() {
  const { scrollTop, clientHeight } = byId("scroller");
  const inSight = shown.slice(scrollTop / ROW_HEIGHT, (scrollTop + clientHeight) / ROW_HEIGHT);
  if (byId("follow").checked && inSight.length) setView(...around(inSight));
}

function filter() {
  const wanted = byId("filter").value.toLowerCase();
  const kept = new Set();
  for (const lane of lanes) {
    if (byId("problems").checked && !lane.troubled) continue;
    lane.text ??= [lane.name, lane.hint, word(lane.status), lane.details.facts, lane.details.texts].join().toLowerCase();
    if (lane.text.includes(wanted)) for (let each = lane; each; each = each.parent) kept.add(each);
  }
  shown = lanes.filter((lane) => kept.has(lane));
  byId("scroller").scrollTop = 0;
  drawLanes();
  follow();
}

// The panel

function facts(pairs) {
  const list = make("dl");
  for (const [name, value] of pairs) list.append(make("dt", "", name), make("dd", "", value));
  return list;
}

function text([title, body]) {
  const section = make("section", "text", make("h3", "", title), make("pre", "", body.slice(0, SHORT_TEXT)));
  if (body.length > SHORT_TEXT) {
    const more = make("button", "", `Show all ${count(body.length)} characters`);
    more.onclick = () => section.replaceChildren(section.firstChild, make("pre", "", body));
    section.append(more);
  }
  return section;
}

function openTab(name, parts) {
  for (const tab of document.querySelectorAll("nav button")) tab.setAttribute("aria-current", tab.id === `tab-${name}`);
  const content = make("div");
  for (const part of parts) content.append(part);
  byId("panel").replaceChildren(content);
  byId("panel").scrollTop = 0;
}

function spent(lane) {
  return lane.children.flatMap((child) => [...(child.usage ? [child.usage] : []), ...spent(child)]);
}

function totals(usages) {
  const sum = (key) => usages.reduce((total, usage) => total + (usage[key] ?? 0), 0);
  const tokens = sum("input_tokens") + sum("output_tokens");
  const priced = usages.some((usage) => usage.cost !== null);
  return [["Tokens", tokens ? count(tokens) : "–"], ["Cost", priced ? `$${sum("cost").toFixed(4)}` : "–"]];
}

function showLane() {
  const lane = selected;
  const history = lane.spans.filter((span) => span.kind !== "moment").map(({ kind, start, end, note }) => [
    word(kind).replace(/^./, (first) => first.toUpperCase()),
    duration(end - start) + (note && note !== kind ? ` · ${note}` : ""),
  ]);
  const below = lane.kind === "call" && lane.children.length ? totals(spent(lane)) : [];
  const about = lane.hint && ["model", "pause", "event"].includes(lane.kind) ? [[lane.kind === "model" ? "Model name" : "Note", lane.hint]] : [];
  const progress = lane.progress.map(([time, value]) => `${clockTime(time, 2)}  ${value}`).join("\n");
  const zoomer = make("button", "", "Zoom to this");
  zoomer.onclick = () => zoomToLane(lane);
  openTab("lane", [
    make("h2", "", lane.name),
    ["", "replied"].includes(lane.status) ? "" : badge(lane.status),
    facts([["Began at", clockTime(lane.start, 3)], ...history, ...about, ...lane.details.facts, ...below]),
    zoomer,
    ...[...lane.details.texts, ...(progress ? [["Progress", progress]] : [])].map(text),
  ]);
}

function select(lane) {
  byId(`lane-${selected?.index}`)?.setAttribute("aria-selected", false);
  selected = lane;
  fill(byId("lanes").children[Math.floor(shown.indexOf(lane) / ROWS_IN_PAGE)]);
  const row = byId(`lane-${lane.index}`);
  row.setAttribute("aria-selected", true);
  row.scrollIntoView({ block: "nearest" });
  byId("lanes").setAttribute("aria-activedescendant", row.id);
  byId("tab-lane").disabled = false;
  showLane();
}

function showRun() {
  openTab("run", [make("h2", "", run.agent), badge(run.status), facts(run.details.facts), ...run.details.texts.map(text)]);
}

// Pointer and keys

const laneAt = (event) => lanes[event.target.closest(".lane")?.id.slice("lane-".length)];

byId("chart").onpointerdown = (down) => {
  const track = byId("ticks").getBoundingClientRect();
  if (down.button || down.clientX < track.left) return;
  const range = (event) => [down.clientX, event.clientX].map((x) => Math.min(Math.max(x, track.left), track.right)).sort((a, b) => a - b);
  const brush = byId("brush");
  document.onpointermove = (move) => {
    const [left, right] = range(move);
    brush.hidden = right - left < 6;
    brush.style.left = `${left - byId("chart").getBoundingClientRect().left}px`;
    brush.style.width = `${right - left}px`;
  };
  document.onpointerup = document.onpointercancel = (up) => {
    const dragged = !brush.hidden && up.type === "pointerup";
    document.onpointermove = document.onpointerup = document.onpointercancel = null;
    brush.hidden = true;
    if (dragged) zoom(...range(up).map((x) => view[0] + ((x - track.left) / track.width) * (view[1] - view[0])));
  };
};
byId("lanes").onclick = (event) => laneAt(event) && select(laneAt(event));
byId("lanes").ondblclick = (event) => laneAt(event) && zoomToLane(laneAt(event));
byId("lanes").onkeydown = (event) => {
  const at = shown.indexOf(selected);
  const next = shown[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: shown.length - 1 }[event.key]];
  if (next) select(next);
  else if (event.key === "Enter" && selected) zoomToLane(selected);
  else if (event.key === "Escape") zoom();
  else return;
  event.preventDefault();
};
byId("reset").onclick = () => zoom();
byId("filter").oninput = byId("problems").onchange = filter;
byId("scroller").onscroll = follow;
byId("follow").onchange = () => (byId("follow").checked ? follow() : zoom());
byId("tab-lane").onclick = showLane;
byId("tab-run").onclick = showRun;
byId("tab-messages").onclick = () => openTab("messages", run.messages.map(text));
window.onresize = drawAxis;

// The first view

document.title = `${run.agent} · trace`;
byId("agent").append(make("bdi", "", run.agent));
byId("status").append(badge(run.status));
byId("run").append(make("bdi", "", run.id), ` · ${new Date(run.began * 1000).toLocaleString()}`);
for (const [name, value] of [
  ["Working", duration(run.end - pausedTime)],
  ...(pauses.length ? [["Paused", duration(pausedTime)]] : []),
  ["Steps", count(run.steps)],
  ["Calls", count(lanes.filter((lane) => lane.kind === "call").length)],
  ...totals([run.usage]),
]) {
  byId("totals").append(make("div", "", make("dt", "", name), make("dd", "", value)));
}
for (const [className, name] of [
  ["bar replied", "model"],
  ["bar completed", "tool"],
  ["report", "progress"],
  ["bar queued", "queued or backing off"],
  ["bar waiting", "waiting"],
  ["bar timed_out", "timed out"],
  ["bar failed", "failed"],
  ["bar cancelled", "cancelled"],
]) {
  byId("legend").append(make("li", "", make("div", className), name));
}
zoom();
byId("follow").checked = lanes.length > MANY_LANES;
follow();
showRun();
