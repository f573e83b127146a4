// Drives one HttpAgent of npm's @ag-ui/client for test_ag_ui_client.py.
//
// Each line of input is one run, as JSON: `add` has the messages to add first, `leaveAt` is a text
// at which to drop the connection, and the rest is passed to runAgent. The output has a line for
// the run's x-run-id header, for each event, and at last for what the client then holds.
const readline = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const [url, key, threadId] = process.argv.slice(2);
const say = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);

// The client strips whatever the protocol does not allow, and only warns of it.
let warnings = [];
console.warn = (...parts) => warnings.push(parts.join(" "));
console.error = () => {};

const agent = new HttpAgent({
  url,
  threadId,
  headers: { authorization: `Bearer ${key}` },
  fetch: async (...request) => {
    const response = await fetch(...request);
    say({ run: response.headers.get("x-run-id") });
    return response;
  },
});

async function run({ add = [], leaveAt, ...parameters }) {
  warnings = [];
  agent.addMessages(add);
  const subscriber = {
    onEvent: ({ event }) => void say({ event }),
    onMessagesChanged: ({ messages }) => {
      if (leaveAt && messages.at(-1).content === leaveAt) agent.abortRun();
    },
  };
  const ending = await agent.runAgent(parameters, subscriber).then(
    ({ result }) => ({ result }),
    (error) => ({ error: String(error) }),
  );
  say({ ...ending, warnings, messages: agent.messages, interrupts: agent.pendingInterrupts });
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    await run(JSON.parse(line));
  }
})();
