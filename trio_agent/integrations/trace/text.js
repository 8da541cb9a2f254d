"use strict";
// Turns values into text, and text into elements.
// Run content reaches the document through `make` alone, which only ever creates text nodes.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

const INVISIBLE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
const JSON_STRING = /(?<=(?:^|[:,[{]) *")((?:[^"\\\n]|\\.)*)(?="(?:[:,\]}]|$))/m;
const WORDS = { replied: "model", backoff: "wait to retry", paused: "ran until the pause" };

/** Spells out control characters and direction overrides, which could disguise a text. */
function visible(text) {
  return text.replace(INVISIBLE, (c) => "\\u" + c.charCodeAt(0).toString(16).padStart(4, "0"));
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) {
    element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

/** Gives each JSON string its own direction, so that it cannot reorder the JSON around it. */
function isolateStrings(text) {
  if (!RIGHT_TO_LEFT.test(text)) return [text];
  return text.split(JSON_STRING).map((part, n) => (n % 2 ? make("bdi", "", part) : part));
}

function button(label, onclick) {
  return Object.assign(make("button", "", label), { onclick });
}

const word = (kind) => WORDS[kind] ?? kind.replaceAll("_", " ");
const capitalize = (text) => text.replace(/^./, (first) => first.toUpperCase());
const badge = (tone, label = word(tone)) => make("span", `badge ${tone}`, label);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const date = (seconds) => new Date(seconds * 1000).toLocaleString();

/** The form in which the filter compares texts. */
const searchable = (...texts) => visible(texts.flat(2).join(" ")).replace(/\s+/g, " ").toLowerCase();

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
