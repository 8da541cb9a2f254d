// Connects the pointer and the keys, and draws the first view.

const MANY_LANES = 150; // past this, the whole run's scale leaves nothing to see
const LEGEND = [
  ["bar replied", "model"],
  ["bar completed", "tool"],
  ["report", "progress"],
  ["bar queued", "queued or backing off"],
  ["bar waiting", "waiting"],
  ["bar timed_out", "timed out"],
  ["bar failed", "failed"],
  ["bar cancelled", "cancelled"],
  ["bar undoing", "undo"],
];

const laneAt = (event) => lanes[event.target.closest(".lane")?.id.slice("lane-".length)];

/** Lets the pointer, which has just gone down, drag across a stretch of time to zoom to it. */
function beginBrush(down) {
  const track = byId("ticks").getBoundingClientRect();
  if (down.button || down.clientX < track.left) return;
  const withinTrack = (x) => Math.min(Math.max(x, track.left), track.right);
  const range = (event) => [down.clientX, event.clientX].map(withinTrack).sort((a, b) => a - b);
  const onScale = (x) => view[0] + ((x - track.left) / track.width) * (view[1] - view[0]);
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
    if (dragged) zoom(...range(up).map(onScale));
  };
}

function moveSelection(event) {
  const at = shown.indexOf(selected);
  const targets = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: shown.length - 1 };
  const next = shown[targets[event.key]];
  if (next) select(next);
  else if (event.key === "Enter" && selected) zoomToLane(selected);
  else return;
  event.preventDefault();
}

/** Escape shows the whole run again: it undoes the zoom, and clears the filter. */
function goBack(event) {
  if (event.key !== "Escape") return;
  if (byId("filter").value) {
    byId("filter").value = "";
    filter();
  }
  zoom();
}

function drawHeader() {
  document.title = `${run.agent} · trace`;
  byId("agent").append(make("bdi", "", run.agent));
  byId("status").append(badge(run.status));
  byId("run").append(make("bdi", "", run.id), ` · ${date(run.began)}`);
  const totals = [
    ["Working", duration(run.end - pausedTime)],
    ...(pauses.length ? [["Paused", duration(pausedTime)]] : []),
    ["Steps", count(run.steps)],
    ["Calls", count(lanes.filter((lane) => lane.kind === "call").length)],
    ["Tokens", run.tokens ? count(run.tokens) : "–"],
    ["Cost", run.cost],
  ];
  for (const [name, value] of totals) {
    byId("totals").append(make("div", "", make("dt", "", name), make("dd", "", value)));
  }
  for (const { what, subject, until } of run.waits) {
    const deadline = until === null ? "" : `, until ${date(until)}`;
    const heading = make("strong", "", `Waiting for ${what}${deadline}: `);
    byId("waits").append(make("li", "", heading, make("bdi", "", isolateStrings(subject))));
  }
  byId("waits").hidden = !run.waits.length;
}

byId("chart").onpointerdown = beginBrush;
byId("lanes").onclick = (event) => laneAt(event) && select(laneAt(event));
byId("lanes").ondblclick = (event) => laneAt(event) && zoomToLane(laneAt(event));
byId("lanes").onkeydown = moveSelection;
byId("reset").onclick = () => zoom();
byId("filter").oninput = byId("problems").onchange = filter;
byId("scroller").onscroll = follow;
byId("follow").onchange = () => (byId("follow").checked ? follow() : zoom());
byId("tab-lane").onclick = showSelected;
byId("tab-run").onclick = showRun;
byId("tab-messages").onclick = showMessages;
document.onkeydown = goBack;
window.onresize = drawAxis;

drawHeader();
byId("legend").append(...LEGEND.map(([look, name]) => make("li", "", make("div", look), name)));
zoom();
byId("follow").checked = lanes.length > MANY_LANES;
follow();
showRun();
