// A small client for AG-UI (https://docs.ag-ui.com).

import { newId } from "./dom.js";

const TEMPORARY = ["run_orphaned", "store_failed", "server_error"];

/** The server understood the request and declined it, so trying again would not help. */
export class Refusal extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export async function post(path, body, { headers, signal } = {}) {
  const response = await fetch(path, {
    method: "POST",
    headers: { "content-type": "application/json", ...headers },
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const text = await response.text();
  throw response.status < 500 ? new Refusal(text, response.status) : new Error(text);
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const frames = (buffer + chunk.value).split("\n\n");
    buffer = frames.pop();
    for (const frame of frames) if (frame.startsWith("data:")) yield JSON.parse(frame.slice(5));
  }
}

/** This page's copy of one thread. The server has the real one. */
export class Thread {
  messages = [];
  progress = new Map(); // by the id of the call
  question = null; // the interrupt that the run waits on

  constructor(id, headers = {}) {
    this.id = id;
    this.headers = headers;
  }

  /**
   * Makes one request, and applies its events. With no `input`, it only catches up.
   * Resolves to the last event. Rejects with a `Refusal`, or another error if it is worth retrying.
   */
  async run(input, { onEvent, signal } = {}) {
    // The page never posts its history, so a tab that is behind cannot rewrite the thread.
    // Naming the last reply that it has makes a snapshot reach that far.
    const known = this.messages.filter(({ role }) => role === "assistant").slice(-1);
    const messages = input ? [] : known.map(({ id, role }) => ({ id, role }));
    const body = { threadId: this.id, runId: newId(), messages, ...input };
    const response = await post("agent/", body, { headers: this.headers, signal });
    for await (const event of readEvents(response)) {
      signal?.throwIfAborted();
      if (event.type === "RUN_STARTED") continue;
      if (event.type === "RUN_ERROR" && event.code !== "run_failed") {
        const { message, code } = event;
        throw TEMPORARY.includes(code) ? new Error(message) : new Refusal(message, code);
      }
      onEvent?.(event);
      this.#apply(event);
      if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return event;
    }
    throw new Error("The connection closed.");
  }

  /** How a call ended, as `{ outcome, value }`, or `undefined` if it has not. */
  resultOf(callId) {
    const message = this.messages.find(({ toolCallId }) => toolCallId === callId);
    if (!message) return undefined;
    const { outcome } = message.metadata;
    return { outcome, value: outcome === "completed" ? JSON.parse(message.content) : {} };
  }

  #reply(id) {
    if (!this.messages.some((message) => message.id === id)) {
      this.messages.push({ id, role: "assistant", content: "" });
    }
    return this.messages.find((message) => message.id === id);
  }

  #apply(event) {
    const { messageId, toolCallId } = event;
    switch (event.type) {
      case "MESSAGES_SNAPSHOT":
        this.messages = event.messages;
        break;
      case "TEXT_MESSAGE_CONTENT":
        this.#reply(messageId).content += event.delta;
        break;
      case "TOOL_CALL_START": {
        const call = { id: toolCallId, function: { name: event.toolCallName, arguments: "" } };
        (this.#reply(event.parentMessageId).toolCalls ??= []).push(call);
        break;
      }
      case "TOOL_CALL_ARGS": {
        const calls = this.messages.flatMap((message) => message.toolCalls ?? []);
        calls.find(({ id }) => id === toolCallId).function.arguments += event.delta;
        break;
      }
      case "ACTIVITY_SNAPSHOT":
        this.progress.set(event.content.toolCallId, event.content.value);
        break;
      case "TOOL_CALL_RESULT": {
        const { content, metadata } = event;
        this.messages.push({ id: messageId, role: "tool", toolCallId, content, metadata });
        if (this.question?.toolCallId === toolCallId) this.question = null;
        break;
      }
      case "RUN_FINISHED":
      case "RUN_ERROR":
        this.question = event.outcome?.interrupts?.[0] ?? null;
    }
  }
}
