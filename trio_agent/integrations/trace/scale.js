// Places times on the page, and draws the axis.
// A long pause is folded, or a night's wait for an approval would leave no room for the work.

const pauses = run.lanes
  .filter((lane) => lane.kind === "pause")
  .map(({ spans: [{ start, end }] }) => ({ start, end }));
const pausedTime = pauses.reduce((sum, pause) => sum + pause.end - pause.start, 0);
const workingTime = Math.max(run.end - pausedTime, 1e-6);
const longestPause = workingTime * Math.min(0.12, 0.4 / pauses.length);
let foldedAway = 0;
for (const pause of pauses) {
  pause.from = pause.start - foldedAway;
  pause.to = pause.from + Math.min(pause.end - pause.start, longestPause);
  pause.folded = pause.end - pause.start > longestPause;
  foldedAway = pause.end - pause.to;
}

/** The last pause that passes `test`, which must hold for all those before it too. */
function lastPause(test) {
  let [low, high] = [0, pauses.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(pauses[middle])) low = middle + 1;
    else high = middle;
  }
  return pauses[low - 1];
}

/** Where `time` is on the folded scale. */
function place(time) {
  const pause = lastPause(({ start }) => start < time);
  if (!pause) return time;
  if (time >= pause.end) return pause.to + time - pause.end;
  return pause.from + ((time - pause.start) / (pause.end - pause.start)) * (pause.to - pause.from);
}

const whole = [0, Math.max(place(run.end), 1e-6)];
let view = whole; // the stretch of the folded scale that is in sight
const share = (time) => (place(time) - view[0]) / (view[1] - view[0]);
const percent = (fraction) => `${Math.min(Math.max(fraction, 0), 1) * 100}%`;

function position(element, start, end) {
  const [left, right] = [share(start), share(end ?? start)];
  element.hidden = right < -1e-9 || left > 1 + 1e-9;
  element.style.left = percent(left);
  if (end !== undefined) element.style.right = percent(1 - right);
  return element;
}

/** A round number of seconds that is at least `rough`. */
function tickStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  const minutes = [15, 30, 60, 120, 300, 600, 1800, 3600];
  const steps = rough > 10 && rough < 3600 ? minutes : [1, 2, 5, 10].map((n) => n * power);
  return steps.find((each) => each >= rough);
}

function drawAxis() {
  const width = Math.max(byId("ticks").clientWidth, 100);
  const step = tickStep(((view[1] - view[0]) * 80) / width);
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
