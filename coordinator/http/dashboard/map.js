// The hosts, the layers on each, and the links that steps take between them.

import { badge, bar, byId, element, layers, note, paint, percent, show, size, span } from "./text.js";

function card(node, deployments) {
  const chips = deployments.flatMap((deployment, number) =>
    deployment.replicas.flatMap((replica) =>
      [...replica.shards, ...replica.incoming].filter((shard) => shard.node === node.name).map((shard) =>
        paint(element("span", `chip ${shard.state}`, `${deployment.name} ${layers(shard)}`), number))));
  const memory = node.devices.map((device) => {
    const planned = node.planned_bytes[device.name] ?? 0;
    return bar(planned / device.memory_bytes, `${device.name} ${size(planned)} of ${size(device.memory_bytes)}`);
  });
  const facts = [node.zone, `load ${percent(node.load)}`].filter(Boolean).join(" · ");
  const made = element("div", `host ${node.state}`, element("h3", "", element("b", "", node.name), badge(node.state)), memory, element("div", "chips", chips), note(facts));
  made.dataset.name = node.name;
  made.title = [node.address, ...node.devices.map((device) => device.description)].join("\n");
  return made;
}

// Each pair of hosts that a replica joins: from stage to stage, and between the ranks of one.
export function hops(replica) {
  const firsts = replica.shards.filter((shard) => !shard.rank);
  const ring = firsts.slice(1).map((shard, at) => [firsts[at], shard]);
  const ranks = replica.shards.filter((shard) => shard.rank).map((shard) => [firsts.find((first) => first.layers[0] === shard.layers[0]), shard]);
  return [...ring, ...ranks].filter(([from, to]) => from && from.node !== to.node);
}

export function describeLink(status, from, to) {
  const paths = (name) => status.nodes.find((node) => node.name === name)?.paths ?? {};
  const path = paths(from)[to] ?? paths(to)[from];
  if (!path?.bandwidth) return "";
  const bits = path.bandwidth * 8;
  return `${bits >= 1e9 ? `${(bits / 1e9).toFixed(1)} Gbit/s` : `${Math.round(bits / 1e6)} Mbit/s`}, ${span(path.latency)}`;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS(byId("links").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

export function drawMap(status) {
  show("hosts", status.nodes.length ? status.nodes.map((node) => card(node, status.deployments))
    : note("No worker has joined. On each host, run ", element("code", "", "tensorherd worker --join TOKEN"), "."));
  const cards = new Map([...byId("hosts").children].map((each) => [each.dataset.name, each]));
  const shapes = status.deployments.flatMap((deployment, number) => deployment.replicas.flatMap(hops).flatMap(([from, to]) => {
    const ends = [from, to].map((shard) => cards.get(shard.node));
    if (!ends.every(Boolean)) return [];
    const [[x1, y1], [x2, y2]] = ends.map((each, end) => [each.offsetLeft + each.offsetWidth * (end ? 0.3 : 0.7), each.offsetTop]);
    const rise = 22 + (number % 3) * 6, healthy = from.state === "ready" && to.state === "ready";
    const line = paint(shape("path", { d: `M${x1},${y1} C${x1},${y1 - rise} ${x2},${y2 - rise} ${x2},${y2}`, class: healthy ? "" : "broken" }), number);
    const label = y1 === y2 && !number ? describeLink(status, from.node, to.node) : "";
    return [line, paint(shape("circle", { cx: x2, cy: y2, r: 4 }), number), shape("text", { x: (x1 + x2) / 2, y: y1 - rise * 0.75 - 4 }, label)];
  }));
  byId("links").replaceChildren(...shapes);
}
