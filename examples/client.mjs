// A client of `hercules-trio serve`, with one tool that runs here, in Node.js.
//
//   node examples/client.mjs "Where is order 1042?" [flags for serve]
//
// PYTHON names the interpreter that has hercules-trio installed.
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

const [question = "Where is order 1042?", ...flags] = process.argv.slice(2);
const server = spawn(process.env.PYTHON ?? "python3", ["-m", "hercules_trio", "serve", ...flags], {
  stdio: ["pipe", "pipe", "inherit"],
});
const send = (line) => server.stdin.write(JSON.stringify(line) + "\n");
server.stdin.on("error", () => {}); // A server that has gone is reported below.

const orders = { 1042: "shipped on Monday" };
const orderStatus = {
  name: "order_status",
  description: "Look up the status of an order.",
  parameters: { type: "object", properties: { order: { type: "integer" } }, required: ["order"] },
};

const waiting = new Map();
let lastId = 0;

function ask(input, fields) {
  const id = ++lastId;
  send({ id, input, ...fields });
  return new Promise((resolve, reject) => waiting.set(id, { resolve, reject }));
}

createInterface({ input: server.stdout }).on("line", (text) => {
  const line = JSON.parse(text);
  if (line.type === "tool_call") {
    const status = orders[line.arguments.order];
    const output = status ?? "there is no such order";
    send({ type: "tool_result", id: line.id, call_id: line.call_id, output, is_error: !status });
  } else if (line.type === "result" || line.type === "error") {
    const request = waiting.get(line.id);
    waiting.delete(line.id);
    if (line.type === "result") request.resolve(line);
    else if (request) request.reject(new Error(`${line.code}: ${line.message}`));
    else console.error(line.message);
  }
});
server.on("close", (status) => {
  for (const { reject } of waiting.values()) reject(new Error(`serve exited with ${status}`));
});

try {
  const result = await ask(question, { tools: [orderStatus], options: { timeout_seconds: 60 } });
  console.log(result.answer);
  console.error(`${result.stop_reason}, tool calls: ${result.usage.tool_calls}`);
  process.exitCode = result.stop_reason === "answered" ? 0 : 1;
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  server.stdin.end();
}
