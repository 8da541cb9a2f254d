// Drives the app of test_asgi_clients.py with the class behind the AI SDK's `useChat`.
const assert = require("node:assert/strict");
const { test } = require("node:test");

const url = process.env.APP_URL;
const ai = require(process.env.CLIENT_PACKAGE);

class Chat extends ai.AbstractChat {
  constructor({ messages = [], body, ...options } = {}) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => void (state.messages = [...state.messages, message]),
      popMessage: () => void (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (n, message) => void (state.messages = state.messages.with(n, message)),
      snapshot: (value) => structuredClone(value),
    };
    const requests = [];
    const counted = (...args) => (requests.push(args), fetch(...args));
    super({
      state,
      transport: new ai.DefaultChatTransport({ api: `${url}chat`, body, fetch: counted }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      ...options,
    });
    this.requests = requests;
  }

  get parts() {
    assert.ifError(this.error);
    return this.lastMessage.parts;
  }

  get text() {
    return this.parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("|");
  }

  get calls() {
    return this.parts.filter(ai.isToolUIPart).map((part) => `${part.type} ${part.state}`);
  }

  async effects() {
    return (await fetch(`${url}effects/${this.id}`)).json();
  }

  async until(condition) {
    while (!condition() && !this.error) await new Promise((done) => setTimeout(done, 5));
  }

  async answer(approved) {
    const count = this.requests.length;
    for (const part of this.parts.filter((each) => each.state === "approval-requested")) {
      await this.addToolApprovalResponse({ id: part.approval.id, approved });
    }
    await this.until(() => this.requests.length > count && this.status === "ready");
  }
}

test("a reply with a call is one message, and the client does not run the call", async () => {
  const chat = new Chat({ onToolCall: () => assert.fail("it was given the call") });
  await chat.sendMessage({ text: "email" });
  const call = chat.parts.find(ai.isToolUIPart);
  assert.deepEqual([call.input, call.output, chat.text], [{ to: "Ada" }, "sent", "heard email"]);
  assert.equal(chat.parts.find((p) => p.type === "data-tool-progress").data.value, "sending");
  assert.deepEqual([chat.messages.length, chat.requests.length], [2, 1]);
  await ai.validateUIMessages({ messages: chat.messages });
});

for (const approved of [true, false]) {
  test(`an approval that is answered ${approved} continues the same message`, async () => {
    const chat = new Chat();
    await chat.sendMessage({ text: "pay" });
    assert.deepEqual(chat.calls, ["tool-pay approval-requested"]);
    await chat.answer(approved);
    assert.deepEqual(chat.calls, [approved ? "tool-pay output-available" : "tool-pay output-denied"]);
    assert.deepEqual([chat.text, chat.messages.length], ["heard pay", 2]);
    assert.deepEqual(await chat.effects(), approved ? ["pay"] : []);
    await ai.validateUIMessages({ messages: chat.messages });
  });
}

for (const [text, effects] of [
  ["delegate", ["pay"]],
  ["pay and email", ["pay", "email"]],
  ["promise", []],
]) {
  test(`the question in "${text}" is asked, answered and settled`, async () => {
    const chat = new Chat();
    await chat.sendMessage({ text });
    assert.equal(chat.text, "");
    await chat.answer(true);
    assert.deepEqual([chat.text, await chat.effects()], [`heard ${text}`, effects]);
    assert.ok(chat.calls.every((call) => call.endsWith("output-available")), chat.calls.join());
    assert.equal(chat.requests.length, 2);
  });
}

test("a sub-agent's text and calls are data parts", async () => {
  const chat = new Chat();
  await chat.sendMessage({ text: "delegate" });
  await chat.answer(true);
  const data = (type) => chat.parts.filter((part) => part.type === type).map((part) => part.data);
  assert.deepEqual(data("data-sub-agent").map((each) => each.status), ["completed"]);
  assert.deepEqual(data("data-sub-agent-text").map((each) => each.text), ["heard pay"]);
  assert.deepEqual(data("data-sub-agent-call").map((e) => [e.toolName, e.output]), [["pay", "paid"]]);
});

test("a run that waits after an approval does not make the client post in a loop", async () => {
  const chat = new Chat();
  await chat.sendMessage({ text: "remind" });
  await chat.answer(true);
  assert.equal(chat.lastMessage.metadata.stopReason, "waiting");
  assert.ok(!ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat));
  assert.equal(chat.requests.length, 2);
});

test("a new message in place of an answer withdraws the call", async () => {
  const chat = new Chat();
  await chat.sendMessage({ text: "pay" });
  await chat.sendMessage({ text: "no" });
  assert.deepEqual([chat.text, await chat.effects()], ["heard pay, no", []]);
});

test("the page runs its own tool", async () => {
  const chat = new Chat({
    body: { tools: [{ name: "locate" }] },
    onToolCall: ({ toolCall: { toolCallId } }) =>
      void chat.addToolOutput({ tool: "locate", toolCallId, output: "Oslo" }),
  });
  await chat.sendMessage({ text: "locate" });
  await chat.until(() => chat.text && chat.status === "ready");
  assert.deepEqual([chat.calls, chat.text], [["tool-locate output-available"], "heard locate"]);
});

test("after stop, the next message cancels the run and goes on", async () => {
  const chat = new Chat({ onData: () => void chat.stop() });
  await chat.sendMessage({ text: "hang" });
  await chat.sendMessage({ text: "hello" });
  assert.deepEqual([chat.text, await chat.effects()], ["heard hang, hello", ["hang cancelled"]]);
});

test("regenerating repeats no call, and editing replaces a message", async () => {
  const chat = new Chat();
  await chat.sendMessage({ text: "email" });
  await chat.regenerate();
  assert.deepEqual([chat.calls, chat.text], [["tool-email output-available"], "heard email"]);
  assert.deepEqual([chat.messages.length, await chat.effects()], [2, ["email"]]);
  for (const text of ["one", "two", "one"]) {
    await chat.sendMessage({ text, messageId: chat.messages[0].id });
    assert.deepEqual([chat.text, chat.messages.length], [`heard ${text}`, 2]);
  }
});

test("a reloaded page resumes the reply that is open, and no other", async () => {
  const chat = new Chat();
  await chat.resumeStream();
  await chat.sendMessage({ text: "pay" });
  const reloaded = new Chat({ id: chat.id, messages: chat.messages.slice(0, 1) });
  await reloaded.resumeStream();
  await reloaded.answer(true);
  await reloaded.resumeStream();
  assert.deepEqual([reloaded.text, reloaded.messages.length], ["heard pay", 2]);
});

test("a failure is an error, and regenerating tries again", async () => {
  const chat = new Chat();
  await chat.sendMessage({ text: "fail once" });
  assert.equal(chat.error.message, "The run failed.");
  await chat.regenerate();
  assert.equal(chat.text, "heard fail once");
});
