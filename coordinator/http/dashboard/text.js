// Builds elements. Everything from the cluster goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const badge = (state) => element("span", `badge ${state}`, state);
export const note = (...words) => element("p", "note", ...words);

export function table(headings, rows, empty) {
  if (!rows.length) return note(empty);
  const line = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  return element("table", "", line("th", headings), rows.map((cells) => line("td", cells)));
}

export function bar(share, label) {
  const filled = element("i", "");
  filled.style.width = `${Math.min(share || 0, 1) * 100}%`;
  return element("div", "bar", filled, element("span", "", label));
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(amount < 10 && power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const percent = (share) => `${Math.round(share * 100)}%`;
export const span = (seconds) => (seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`);
export const layers = (shard) => `${shard.layers[0]}–${shard.layers[1] - 1}`;

// Replaces only what has changed, so that a selection or a scroll elsewhere survives.
export function show(id, ...children) {
  const fresh = element("div", "", ...children), target = byId(id);
  if (fresh.innerHTML !== target.innerHTML) target.replaceChildren(...fresh.childNodes);
}

export function paint(made, number) {
  made.style.setProperty("--hue", (210 + number * 137) % 360);
  return made;
}
