// A chat through the same API that other programs use.

import { byId, element } from "./text.js";

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

export function offerModels(deployments) {
  const choice = byId("model"), chosen = choice.value, names = deployments.map((each) => each.name);
  if (names.join() === [...choice.options].map((each) => each.value).join()) return;
  choice.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

export function startChat(call) {
  let history = [], running = null;

  async function ask(content) {
    const thought = element("span", "thought"), said = element("span", ""), answer = element("p", "assistant", thought, said);
    const messages = [...history, { role: "user", content }];
    byId("talk").append(element("p", "user", content), answer);
    try {
      const body = JSON.stringify({ model: byId("model").value, messages, stream: true });
      for await (const part of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
        if (part.error) throw new Error(part.error.message);
        thought.append(part.choices[0].delta.reasoning_content ?? "");
        said.append(part.choices[0].delta.content ?? "");
        byId("talk").scrollTop = byId("talk").scrollHeight;
      }
    } catch (error) {
      if (error.name !== "AbortError") answer.append(element("span", "reason", error.message));
    }
    if (said.textContent && answer.isConnected) history = [...messages, { role: "assistant", content: said.textContent }];
  }

  byId("chat").addEventListener("submit", async (event) => {
    event.preventDefault();
    const content = byId("message").value.trim();
    if (running || !content) return running?.abort();
    [running, byId("message").value, byId("send").textContent] = [new AbortController(), "", "Stop"];
    await ask(content);
    [running, byId("send").textContent] = [null, "Send"];
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    byId("talk").replaceChildren();
  });
}
