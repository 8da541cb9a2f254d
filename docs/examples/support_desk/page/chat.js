// The customer's side: one chat, followed through dropped connections, restarts and waits.

import { post, Refusal, Thread } from "./agui.js";
import { byId, element, newId, onClick, sleep } from "./dom.js";

const POLL_MS = 700;
const TITLES = { look_up_order: "Look up order", refund: "Refund order" };
const STATES = {
  running: "Working",
  waiting: "Waiting for a manager",
  completed: "Done",
  refused: "Not refunded",
  rejected: "Skipped",
  cancelled: "Stopped",
  failed: "Failed",
  timed_out: "Timed out",
};

// Each tab keeps its own chat. A new tab, or a browser that was closed, opens the latest one.
const thread = new Thread((sessionStorage.thread ??= localStorage.thread ??= newId()));
const otherTabs = new BroadcastChannel(thread.id);

let connection = new AbortController();
let working = false; // a request is open, and it is not just a look at a waiting refund
let offline = false;
let sending = null; // the message that the server has not accepted yet
let notice = ""; // what went wrong with the last thing that the customer did

// Drawing

function callCard({ id, function: call }) {
  const result = thread.resultOf(id);
  let state = result?.outcome ?? (working || offline ? "running" : "cancelled");
  if (result?.value.refunded === false) state = "refused";
  if (!result && thread.question?.toolCallId === id) state = "waiting";
  const progress = state === "running" && thread.progress.get(id);
  const order = call.arguments.match(/\d+/)?.[0] ?? ""; // they may be incomplete JSON so far
  return element(
    "div",
    { className: `call ${state}` },
    element("b", {}, `${TITLES[call.name] ?? call.name} ${order}`),
    element("span", { className: "dim" }, progress ? progress.doing : (STATES[state] ?? state)),
    progress ? element("progress", { value: progress.fraction }) : "",
  );
}

function drawLog() {
  const nodes = thread.messages
    .filter(({ role }) => role !== "tool")
    .flatMap(({ role, content, toolCalls = [] }) => [
      ...(content ? [element("p", { className: role }, content)] : []),
      ...toolCalls.map(callCard),
    ]);
  if (sending) nodes.push(element("p", { className: "user sending" }, sending.content));

  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const changed = nodes.findIndex((node, n) => !node.isEqualNode(log.children[n]));
  const kept = changed < 0 ? nodes.length : changed;
  while (log.children.length > kept) log.lastChild.remove();
  log.append(...nodes.slice(kept));
  if (atEnd || sending) log.scrollTop = log.scrollHeight;
}

function draw() {
  const waiting = thread.question ? "You can keep writing while you wait." : "";
  byId("status").textContent = offline ? "Reconnecting…" : notice || waiting;
  byId("status").classList.toggle("failed", Boolean(notice) && !offline);
  byId("stop").hidden = !working || Boolean(sending || thread.question);
  byId("withdraw").hidden = working || !thread.question;
  for (const button of [byId("send"), ...byId("hints").children]) button.disabled = working;
  drawLog();
}

// Talking to the server

/** Tries `action` until the server answers. That is safe, since it starts nothing twice. */
async function persist(action, signal) {
  for (;;) {
    try {
      return await action();
    } catch (error) {
      signal?.throwIfAborted();
      offline = !(error instanceof Refusal);
      if (!offline) throw error;
      draw();
      await sleep(POLL_MS);
    }
  }
}

/** One request. Once the server has taken `input`, any retry only catches up. */
async function request(input, signal) {
  const onEvent = () => {
    if (input) otherTabs.postMessage("changed");
    if (sending) thread.messages.push(sending);
    [input, sending, offline] = [undefined, null, false];
    queueMicrotask(() => {
      working ||= !thread.question; // a manager has decided, and the answer is on its way
      draw();
    });
  };
  return persist(() => thread.run(input, { onEvent, signal }), signal);
}

async function deliver(message, signal) {
  try {
    await request({ runId: newId(), messages: [message] }, signal);
  } catch (error) {
    if (error.code !== "interrupt_pending") throw error;
    await persist(() => post("note", { threadId: thread.id, ...message }, { signal }), signal);
    otherTabs.postMessage("changed");
  }
}

/** Gives a refused message back to the customer, so that it never looks as if it was sent. */
function showRefusal({ code, message }) {
  const why = code === "thread_busy" ? "This chat is busy in another tab." : message;
  notice = sending ? `Your message was not sent. ${why}` : why;
  if (sending) byId("text").value = `${sending.content} ${byId("text").value}`.trim();
  sending = null;
}

/** Does `action`, if there is one, and then keeps up with the thread until it is idle. */
async function follow(action) {
  connection.abort();
  const { signal } = (connection = new AbortController());
  const refused = (error) => {
    if (!(error instanceof Refusal)) throw error;
    showRefusal(error);
  };
  try {
    working = Boolean(action) || !thread.question;
    draw();
    await action?.(signal).catch(refused);
    for (let again = true; again; ) {
      const last = await request(undefined, signal).catch(refused);
      if (last?.type === "RUN_ERROR") notice = "The assistant failed. Please write again.";
      again = Boolean(last && (thread.question || last.metadata?.stopReason === "shutdown"));
      working = again && !thread.question;
      draw();
      if (again) await sleep(POLL_MS);
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  }
}

// What the customer can do

function say(content) {
  if (working || !content.trim()) return;
  const message = (sending = { id: newId(), role: "user", content });
  localStorage.thread = thread.id;
  notice = "";
  follow((signal) => deliver(message, signal));
}

/** This answers one question, so it cannot undo a refund that a manager has just approved. */
function withdraw() {
  const resume = [{ interruptId: thread.question.id, status: "cancelled" }];
  notice = "";
  follow((signal) => request({ resume }, signal));
}

function stop() {
  post("agent/cancel", { threadId: thread.id }).catch(() => {
    notice = "Could not stop. Please try again.";
    draw();
  });
}

function newChat() {
  sessionStorage.thread = localStorage.thread = newId();
  location.reload();
}

document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  const { value } = byId("text");
  byId("text").value = "";
  say(value);
};
onClick(byId("withdraw"), withdraw);
onClick(byId("stop"), stop);
onClick(byId("new"), newChat);
new ResizeObserver(([{ target }]) => (target.scrollTop = target.scrollHeight)).observe(byId("log"));

const [teapot, apron] = await persist(async () => (await post("account")).json());
for (const hint of [
  `Where is order ${apron.order}?`,
  `Order ${teapot.order} arrived cracked. Can I have a refund?`,
]) {
  byId("hints").append(onClick(element("button", {}, hint), () => say(hint)));
}
otherTabs.onmessage = () => working || follow();
follow();
