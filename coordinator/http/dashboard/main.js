// Asks for a token, then for the cluster's status every second.

import { offerModels, startChat } from "./chat.js";
import { drawMap } from "./map.js";
import { drawPanels } from "./panels.js";
import { byId } from "./text.js";

const POLL_MS = 1000, PATIENCE_MS = 5000;
let timer;

async function call(path, options) {
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${sessionStorage.getItem("token")}` } });
  if (response.ok) return response;
  const message = await response.json().then((body) => body.error.message, () => response.statusText);
  throw Object.assign(new Error(message), { status: response.status });
}

function enter(token) {
  token ? sessionStorage.setItem("token", token) : sessionStorage.removeItem("token");
  byId("login").hidden = Boolean(token);
  byId("leave").hidden = !token;
  document.querySelector("main").hidden = true;
  byId("summary").textContent = byId("token").value = "";
  clearTimeout(timer);
  if (token) refresh();
}

async function refresh() {
  const main = document.querySelector("main"), count = (items, noun) => `${items.length} ${noun}${items.length === 1 ? "" : "s"}`;
  try {
    const status = await (await call("api/status", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    if (!sessionStorage.getItem("token")) return;
    const down = status.nodes.filter((node) => ["offline", "failed"].includes(node.state)).length;
    byId("summary").textContent = `${count(status.nodes, "host")}${down ? `, ${down} down` : ""} · ${count(status.deployments, "model")}`;
    [byId("problem").textContent, main.hidden, main.className] = ["", false, ""];
    drawPanels(status);
    drawMap(status);
    offerModels(status.deployments);
  } catch (error) {
    byId("problem").textContent = error.status ? error.message : "The coordinator does not answer.";
    main.className = "stale";
    if ([401, 403].includes(error.status)) return enter("");
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  enter(byId("token").value.replace(/[^!-~]/g, ""));
});
byId("leave").addEventListener("click", () => {
  byId("clear").click();
  enter("");
});
startChat(call);
enter(sessionStorage.getItem("token"));
