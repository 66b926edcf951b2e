// The models, transfers, jobs and events.

import { describeLink, hops } from "./map.js";
import { badge, element, layers, note, paint, percent, show, size, span, table } from "./text.js";

const figure = (value, label) => element("div", "figure", element("b", "", value), label);

function replicaRow(status, replica) {
  const blocks = replica.shards.map((shard) => {
    const loaded = shard.progress.loaded_bytes / (shard.progress.total_bytes || 1);
    const doing = shard.state === "ready" ? `busy ${percent(shard.busy)}` : shard.state === "loading" ? `loading ${percent(loaded)}` : shard.state;
    const block = element("div", `stage ${shard.state}`, element("b", "", shard.node), `${layers(shard)}${shard.ranks > 1 ? ` rank ${shard.rank}` : ""} · ${doing}`);
    block.style.flexGrow = (shard.layers[1] - shard.layers[0]) / shard.ranks;
    block.title = shard.error;
    return block;
  });
  const usage = replica.usage;
  const links = hops(replica).map(([from, to]) => `${from.node} → ${to.node} ${describeLink(status, from.node, to.node)}`);
  const facts = element("p", "note", "breaker ", badge(replica.breaker), !replica.healthy && badge("unhealthy"), replica.retiring && badge("retiring"),
    ` ${usage.running} running, ${usage.waiting} waiting · KV ${percent(usage.kv_pages_used / (usage.kv_pages || 1))}`,
    replica.limit && ` · limited by ${replica.limit}`);
  facts.title = links.join("\n");
  return element("div", "replica", element("div", "stages", blocks), facts);
}

function modelCard(status, deployment, number) {
  const speed = deployment.speed, timed = (seconds) => (seconds ? span(seconds) : "–");
  const name = element("div", "name", element("h3", "", element("b", "", deployment.name), badge(deployment.state)), note(deployment.model));
  const figures = [figure(speed.tokens_per_second.toFixed(0), "tokens/s"), figure(timed(speed.first_token_seconds), "to the first"), figure(timed(speed.between_tokens_seconds), "between")];
  return paint(element("div", "model", element("div", "heading", name, figures), deployment.reason && element("p", "reason", deployment.reason),
    deployment.replicas.map((replica) => replicaRow(status, replica))), number);
}

const before = new Map();

function transferRow(node) {
  const store = node.store, total = store.peer_bytes + store.origin_bytes + store.published_bytes, now = performance.now() / 1000;
  const [then, earlier] = before.get(node.name) ?? [now, total];
  before.set(node.name, [now, total]);
  const rate = total > earlier ? `${size((total - earlier) / (now - then))}/s` : "–";
  return total || store.disk_bytes ? [[node.name, rate, size(store.peer_bytes), size(store.origin_bytes), size(store.disk_bytes), store.failed_transfers]] : [];
}

export function drawPanels(status) {
  show("models", status.deployments.length ? status.deployments.map((each, number) => modelCard(status, each, number))
    : note("Nothing is deployed. Run ", element("code", "", "tensorherd deploy MODEL"), "."));
  show("transfers", table(["Host", "Now", "From peers", "From origins", "On disk", "Failed"], status.nodes.flatMap(transferRow), "No weights have moved yet."));
  show("jobs", table(["Job", "State", "Hosts", "Restarts"], status.jobs.map((job) => [job.name, badge(job.state), job.nodes.join(", "), job.restarts]), "No jobs."));
  const events = status.events.toReversed().map((each) => [new Date(each.time * 1000).toLocaleTimeString("en-GB"), each.subject, each.message]);
  show("events", table(["Time", "Subject", "Event"], events, "Nothing has happened yet."));
}
