// The manager's side: a card for each refund that waits.
// A card stays where it is until the manager clears it, so a click never lands on another's button.

import { Refusal, Thread } from "./agui.js";
import { byId, element, onClick, sleep } from "./dom.js";

const POLL_MS = 700;
const DECLINED = "A manager declined the refund.";

const signedIn = { authorization: `Bearer ${location.hash.slice(1)}` };
const cards = new Map(); // by the id of the question
let versions = new Map(); // the question that each version of a waiting run asks

const threadOf = ({ threadId, customer }) =>
  new Thread(threadId, { ...signedIn, "x-customer": customer });

class Card {
  state = "open"; // then "deciding", and "done"
  #quote = element("blockquote", { tabIndex: 0 });
  #outcome = element("output", {});
  #buttons = [
    onClick(element("button", { className: "primary" }, "Approve"), () => this.#decide(true)),
    onClick(element("button", {}, "Decline"), () => this.#decide(false)),
  ];

  constructor(chat, question) {
    this.chat = chat;
    this.question = question;
    const { order, item, dollars } = question.metadata.input; // what the approval covers
    this.node = element(
      "div",
      { className: "request" },
      element("b", {}, `Refund $${dollars} for order ${order}`),
      element("span", { className: "dim" }, `${item} · customer ${chat.customer.slice(0, 6)}`),
      this.#quote,
      element("div", { className: "row" }, ...this.#buttons),
      this.#outcome,
    );
  }

  /** Shows the last things that the customer wrote. */
  quote(thread) {
    const said = thread.messages.filter(({ role }) => role === "user").slice(-3);
    this.#quote.textContent = said.map(({ content }) => `“${content}”`).join("\n");
    this.#quote.scrollTop = this.#quote.scrollHeight;
  }

  /** The refund has left the queue without this card. Finds out what became of it. */
  async reconcile() {
    const thread = threadOf(this.chat);
    await thread.run();
    if (this.state === "open" && thread.question?.id !== this.question.id) {
      this.#finish(thread, "Decided elsewhere.");
    }
  }

  async #decide(approved) {
    this.#show("deciding", approved ? "Approving…" : "Declining…");
    const payload = approved ? { approved } : { approved, reason: DECLINED };
    const resume = [{ interruptId: this.question.id, status: "resolved", payload }];
    const thread = threadOf(this.chat);
    let late = false; // the server ignores an answer to a closed question, and only catches up
    try {
      await thread.run({ resume }, { onEvent: ({ type }) => (late ||= type === "MESSAGES_SNAPSHOT") });
    } catch (error) {
      const why = error instanceof Refusal ? error.message : "The server did not answer.";
      return this.#show("open", `Your decision may not have been saved. ${why} Try again.`, "failed");
    }
    if (thread.question?.id === this.question.id) {
      this.#show("open", "The chat was busy, so your decision was not saved. Try again.", "failed");
    } else {
      this.#finish(thread, late ? "Too late: this was already decided." : "");
    }
  }

  #finish(thread, preface) {
    const { refunded, dollars, why } = thread.resultOf(this.question.toolCallId)?.value ?? {};
    let outcome = "The refund did not finish. Check the order before paying it again.";
    if (refunded !== undefined) outcome = refunded ? `Refunded $${dollars}.` : `Not refunded. ${why}`;
    this.#show("done", `${preface} ${outcome}`.trim(), refunded ? "completed" : "failed");
  }

  #show(state, text, tone = "") {
    this.state = state;
    Object.assign(this.#outcome, { textContent: text, className: tone });
    for (const button of this.#buttons) button.disabled = state !== "open";
    byId("clear").disabled &&= state !== "done";
  }
}

/** Adds or updates the card of a waiting chat. Resolves to the id of its question. */
async function readChat(chat) {
  const thread = threadOf(chat);
  await thread.run();
  const { question } = thread;
  if (!question) return undefined;
  if (!cards.has(question.id)) {
    cards.set(question.id, new Card(chat, question));
    byId("queue").append(cards.get(question.id).node);
  }
  cards.get(question.id).quote(thread);
  return question.id;
}

async function refresh() {
  const response = await fetch("queue", { headers: signedIn });
  if (response.status === 401) return void (byId("queue").dataset.empty = await response.text());
  const latest = new Map();
  for (const chat of await response.json()) {
    latest.set(chat.version, versions.get(chat.version) ?? (await readChat(chat)));
  }
  versions = latest;
  byId("queue").dataset.empty = "No refunds are waiting.";
  const waiting = new Set(versions.values());
  for (const [id, card] of cards) {
    if (card.state === "open" && !waiting.has(id)) await card.reconcile();
  }
}

onClick(byId("clear"), () => {
  for (const [id, card] of cards) {
    if (card.state !== "done") continue;
    card.node.remove();
    cards.delete(id);
  }
  byId("clear").disabled = true;
});
window.onhashchange = () => location.reload();

while (location.hash) {
  await refresh().catch(() => (byId("queue").dataset.empty = "Reconnecting…"));
  await sleep(POLL_MS);
}
