// The panel beside the lanes. `describe` says what it shows of a lane, for the filter too.

const SHORT_TEXT = 20000; // characters, past which a text is shown on request
const LONG_TEXT = 80; // characters, past which it has a Copy button
const LATEST_BLOCKS = 30; // of a request's messages, those before these are shown on request

const titled = (texts) => texts.map(([title, body]) => ({ title, body }));

function describe(lane) {
  const history = lane.spans
    .filter((span) => span.kind !== "moment")
    .map(({ kind, start, end, note }) => [
      capitalize(word(kind)),
      [duration(end - start), note].filter(Boolean).join(" · "),
    ]);
  const noted = lane.hint && ["pause", "event"].includes(lane.kind) ? [["Note", lane.hint]] : [];
  const progress = lane.progress.map(([time, value]) => `${clockTime(time, 2)}  ${value}`);
  const texts = [...lane.details.texts, ...(progress.length ? [["Progress", progress.join("\n")]] : [])];
  return {
    facts: [["Began at", clockTime(lane.start, 3)], ...history, ...noted, ...lane.details.facts],
    blocks: titled(texts),
  };
}

const sectionsOf = (lane) => (lane.request === null ? [] : requestSections(lane.request));

/** Whether `block` shows `wanted`. Blocks are shared, so each remembers its last answer. */
function blockShows(block, wanted) {
  if (block.asked !== wanted) {
    const { title, isError, mark, body, original } = block;
    const texts = [title, isError && "error", mark, body, original && ["Original", original]];
    block.text ??= searchable(texts.filter(Boolean));
    [block.asked, block.answer] = [wanted, block.text.includes(wanted)];
  }
  return block.answer;
}

function panelShows(lane, wanted) {
  const { facts, blocks } = (lane.description ??= describe(lane));
  const shows = (block) => blockShows(block, wanted);
  return (
    (lane.factsText ??= searchable(facts)).includes(wanted) ||
    blocks.some(shows) ||
    sectionsOf(lane).some((each) => searchable(each.heading).includes(wanted) || each.blocks.some(shows))
  );
}

// Drawing

function drawFacts(pairs) {
  return make("dl", "", pairs.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that is served over plain HTTP has only the older way.
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const done = document.execCommand("copy");
  document.oncopy = null;
  if (!done) throw new Error("the browser refused to copy");
}

function copyButton(text) {
  const element = button("Copy", async (event) => {
    event.preventDefault();
    element.textContent = await copy(text).then(() => "Copied", () => "Could not copy");
    setTimeout(() => (element.textContent = "Copy"), 2000);
  });
  return element;
}

function drawBody(body) {
  const text = make("pre", "", isolateStrings(body.slice(0, SHORT_TEXT)));
  if (body.length <= SHORT_TEXT) return [text];
  const more = button(`Show all ${count(body.length)} characters`, () => {
    text.replaceWith(make("pre", "", isolateStrings(body)));
    more.remove();
  });
  return [text, more];
}

function drawBlock({ title, body, isError, mark, original, folded }) {
  const heading = make(folded ? "summary" : "h3", "", make("bdi", "", title));
  if (isError) heading.append(badge("failed", "error"));
  if (mark) heading.append(badge("waiting", mark));
  if (body?.length > LONG_TEXT) heading.append(copyButton(body));
  const block = make(folded ? "details" : "section", "text", heading, body ? drawBody(body) : []);
  if (original !== undefined) block.append(drawBlock({ title: "Original", body: original, folded: true }));
  return block;
}

function drawSection({ heading, blocks, showsLatest }) {
  const earlier = showsLatest ? blocks.slice(0, -LATEST_BLOCKS) : [];
  const more = button("Show the earlier messages", () => {
    more.replaceWith(make("div", "", earlier.map(drawBlock)));
  });
  const latest = blocks.slice(earlier.length).map(drawBlock);
  return make("section", "part", make("h2", "", heading), earlier.length ? more : [], latest);
}

function openTab(name, ...parts) {
  for (const tab of document.querySelectorAll("nav button")) {
    tab.setAttribute("aria-current", tab.id === `tab-${name}`);
  }
  byId("panel").replaceChildren(make("div", "", ...parts));
  byId("panel").scrollTop = 0;
}

function showLane(lane, badges, zoomToIt) {
  const { facts, blocks } = describe(lane);
  openTab(
    "lane",
    make("div", "title", make("h2", "", lane.name), badges, button("Zoom to this", zoomToIt)),
    drawFacts(facts),
    blocks.map(drawBlock),
    sectionsOf(lane).map(drawSection),
  );
}

function showRun() {
  const title = make("div", "title", make("h2", "", run.agent), badge(run.status));
  openTab("run", title, drawFacts(run.details.facts), titled(run.details.texts).map(drawBlock));
}

function showMessages() {
  openTab("messages", conversations[0].map(drawBlock));
}

// Resizing. The panel is beside the lanes, or below them on a narrow screen.

const isBelow = () => byId("splitter").offsetWidth > byId("splitter").offsetHeight;

/** Gives the panel this fraction of the room. */
function resizePanel(fraction) {
  const percentage = Math.round(Math.min(Math.max(fraction, 0.15), 0.8) * 1000) / 10;
  document.querySelector("main").style.setProperty("--panel", `${percentage}%`);
  byId("splitter").setAttribute("aria-valuenow", percentage);
  drawAxis();
}

function fractionBeyond(x, y) {
  const { right, bottom, width, height } = document.querySelector("main").getBoundingClientRect();
  return isBelow() ? (bottom - y) / height : (right - x) / width;
}

byId("splitter").onpointerdown = (event) => event.target.setPointerCapture(event.pointerId);
byId("splitter").onpointermove = ({ target, pointerId, clientX, clientY }) => {
  if (target.hasPointerCapture(pointerId)) resizePanel(fractionBeyond(clientX, clientY));
};
byId("splitter").onkeydown = (event) => {
  const change = { ArrowLeft: 0.05, ArrowUp: 0.05, ArrowRight: -0.05, ArrowDown: -0.05 }[event.key];
  const { left, top } = document.querySelector("aside").getBoundingClientRect();
  if (change) resizePanel(fractionBeyond(left, top) + change);
};
