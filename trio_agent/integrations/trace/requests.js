// Puts together what the model was sent, from the tables that `_requests.py` made.
//
// The result is a list of blocks. A block has a `title`, and may have a `body`, a `mark` that says
// how it differs from the conversation, and the `original` of a rewritten text. Requests share
// their blocks, so that the filter searches each text once.

function messageBlock(index, position) {
  const { title, text, is_error: isError, clearable_size: size } = run.messages[index];
  const number = position === null ? "" : `${position + 1}. `;
  return { title: number + title, body: run.texts[text], isError, size };
}

const conversations = run.conversations.map((indexes) => indexes.map(messageBlock));

const toolBlocks = run.toolboxes.map((tools) =>
  tools.map(([name, text]) => ({ title: name, body: run.texts[text], folded: true })),
);

const setupBlocks = run.setups.map(({ settings, instructions, output_schema: schema }) => {
  const lines = settings.map(([name, value]) => `${name}: ${value}`);
  return [
    { title: "Instructions", body: run.texts[instructions] },
    { title: "Settings", body: lines.join("\n") },
    { title: "Output schema", body: run.texts[schema], folded: true },
  ].filter((block) => block.body);
});

function partsOf(request) {
  const pieces = [];
  for (let wanted = Infinity; wanted > 0; request = run.requests[request.after]) {
    if (wanted > request.shared) pieces.push(request.parts.slice(0, wanted - request.shared));
    wanted = Math.min(wanted, request.shared);
  }
  return pieces.reverse().flat();
}

function clearedBlock(block, { cleared_to: body }) {
  if (block.cleared?.body !== body) {
    const { title, isError, body: original } = block;
    block.cleared = { title, isError, body, original, mark: "rewritten" };
  }
  return block.cleared;
}

function writtenBlock(part, conversation) {
  const original = part.origin === "rewritten" ? conversation[part.replaces].body : undefined;
  part.block ??= { ...messageBlock(part.message, part.replaces), mark: part.origin, original };
  return part.block;
}

/** The messages of a request, with a block for each stretch of the conversation that it lacks. */
function sentBlocks(request) {
  const conversation = conversations[request.conversation];
  const blocks = [];
  let next = 0;
  const skipTo = (position) => {
    if (position > next) {
      const title = position - next > 1 ? `${next + 1} to ${position}.` : `${position}.`;
      blocks.push({ title, mark: "left out", messages: position - next });
    }
    next = Math.max(next, position + 1);
  };
  for (const part of partsOf(request)) {
    if ("message" in part) {
      if (part.replaces !== null) skipTo(part.replaces);
      blocks.push(writtenBlock(part, conversation));
      continue;
    }
    for (let position = part.start; position < part.stop; position++) {
      const block = conversation[position];
      const cleared = part.cleared_to !== null && block.size > part.cleared_size;
      skipTo(position);
      blocks.push(cleared ? clearedBlock(block, part) : block);
    }
  }
  skipTo(request.available);
  return blocks;
}

/** Such as "12 messages, 30 left out, 1 added". */
function summarize(blocks) {
  const marks = new Map();
  for (const { mark, messages = 1 } of blocks) {
    if (mark) marks.set(mark, (marks.get(mark) ?? 0) + messages);
  }
  const sent = blocks.filter((block) => block.mark !== "left out").length;
  return [plural(sent, "message"), ...[...marks].map(([mark, n]) => `${count(n)} ${mark}`)].join(", ");
}

/** The sections of the panel that show request number `index`. */
function requestSections(index) {
  const request = run.requests[index];
  const tools = toolBlocks[run.setups[request.setup].tools];
  const messages = sentBlocks(request);
  return [
    { heading: "Sent to the model", blocks: setupBlocks[request.setup] },
    { heading: plural(tools.length, "tool"), blocks: tools },
    { heading: summarize(messages), blocks: messages, showsLatest: true },
  ];
}
