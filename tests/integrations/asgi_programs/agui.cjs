// Drives the app of test_asgi_clients.py with the official AG-UI client.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { HttpAgent } = require("@ag-ui/client");

const url = process.env.APP_URL;
console.warn = (...words) => assert.fail(`the client warned: ${words.join(" ")}`);

const open = (threadId = crypto.randomUUID()) => new HttpAgent({ url, threadId });
const said = (agent) =>
  agent.messages.filter((m) => m.role !== "activity" && m.content).map((m) => m.content);
const effects = async (agent) => (await fetch(`${url}effects/${agent.threadId}`)).json();
const approve = (agent) =>
  agent.pendingInterrupts.map(({ id }) => ({
    interruptId: id,
    status: "resolved",
    payload: { approved: true },
  }));

async function run(agent, parameters, subscriber) {
  const events = [];
  const onEvent = ({ event }) => void events.push(event);
  await agent.runAgent(parameters, { onEvent, ...subscriber });
  assert.equal(events.at(-1).type, "RUN_FINISHED", JSON.stringify(events.at(-1)));
  return events;
}

function say(agent, content, ...rest) {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  return run(agent, ...rest);
}

test("opening a new thread is not an error", async () => {
  assert.equal((await run(open())).length, 2);
});

test("a call's arguments arrive in pieces, and a second client sees the same chat", async () => {
  const agent = open();
  const events = await say(agent, "email");
  assert.equal(events.filter((e) => e.type === "TOOL_CALL_ARGS").length, 2);
  assert.deepEqual(JSON.parse(agent.messages[1].toolCalls[0].function.arguments), { to: "Ada" });
  const other = open(agent.threadId);
  await run(other);
  assert.deepEqual(other.messages, agent.messages.filter((m) => m.role !== "activity"));
});

test("an approval runs its call once", async () => {
  const agent = open();
  await say(agent, "pay");
  const resume = approve(agent);
  assert.deepEqual(await effects(agent), []);
  await run(agent, { resume });
  await run(agent, { resume });
  assert.deepEqual(await effects(agent), ["pay"]);
  assert.deepEqual(said(agent), ["pay", "paid", "heard pay"]);
});

test("after abortRun, the next message cancels the run and goes on", async () => {
  const agent = open();
  agent.addMessage({ id: "1", role: "user", content: "hang" });
  await agent.runAgent({}, { onActivitySnapshotEvent: () => agent.abortRun() }).catch(() => {});
  await say(agent, "hello");
  assert.deepEqual(await effects(agent), ["hang cancelled"]);
  assert.equal(said(agent).at(-1), "heard hang, hello");
});

test("regenerating asks once more, and repeats no call", async () => {
  const agent = open();
  await say(agent, "email");
  const first = agent.messages.at(-1).id;
  agent.setMessages(agent.messages.slice(0, 1));
  await run(agent);
  assert.deepEqual(said(agent), ["email", "sent", "heard email"]);
  assert.notEqual(agent.messages.at(-1).id, first);
  assert.deepEqual(await effects(agent), ["email"]);
});

test("an edit replaces the message and all that followed it", async () => {
  const agent = open();
  for (const text of ["one", "two", "three"]) await say(agent, text);
  agent.setMessages(agent.messages.slice(0, 2));
  await say(agent, "deux");
  await say(agent, "trois");
  assert.equal(said(agent).at(-1), "heard one, deux, trois");
});

test("the page runs its own tool, and the run goes on with the result", async () => {
  const agent = open();
  const tools = [{ name: "locate", description: "Where the user is", parameters: {} }];
  const { outcome } = (await say(agent, "locate", { tools })).at(-1);
  const [toolCallId] = outcome.pendingToolCallIds;
  agent.addMessage({ id: "result", role: "tool", toolCallId, content: "Oslo" });
  await run(agent, { tools });
  assert.deepEqual(said(agent), ["locate", "Oslo", "heard locate"]);
});

test("state is shared, and an edit during a pause survives", async () => {
  const agent = open();
  agent.setState({ budget: 1 });
  await say(agent, "pay");
  agent.setState({ budget: 5 });
  await run(agent, { resume: approve(agent) });
  assert.deepEqual(agent.state, { budget: 5, paid: true });
});

test("a sub-agent shows its work, through a pause", async () => {
  const agent = open();
  const events = [...(await say(agent, "delegate"))];
  events.push(...(await run(agent, { resume: approve(agent) })));
  const ends = events.filter((e) => e.type === "SUBAGENT_FINISHED").map((e) => e.outcome.type);
  assert.deepEqual(ends, ["suspended", "success"]);
  const inner = agent.messages.filter((m) => m.subagentRunId && m.content).map((m) => m.content);
  assert.deepEqual(inner, ["paid", "heard pay"]);
  await say(agent, "thanks");
  assert.equal(said(agent).at(-1), "heard delegate, thanks");
});

test("a held reply is sent only once it is accepted", async () => {
  const agent = open();
  await say(agent, "promise");
  assert.deepEqual(said(agent), ["promise"]);
  await run(agent, { resume: approve(agent) });
  assert.deepEqual(said(agent), ["promise", "heard promise"]);
});
