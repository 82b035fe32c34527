// Makes elements, and words for numbers. A string only ever becomes a text node.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.map((child) => (child instanceof Node ? child : visible(String(child)))));
  return node;
}

export const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const span = (classes, ...children) => element("span", { class: classes }, ...children);

// Spells out control characters, and those that would reorder the text around them.
export const visible = (text) =>
  text.replace(
    /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

// Leaves alone the children that are the same, so that a refresh takes away neither a selection nor the focus.
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// A column is [title, its cell for an item, its class].
export function fillTable(table, columns, items) {
  const heading = columns.map(([title, , kind]) => element("th", { scope: "col", class: kind }, title));
  const cells = (item) => columns.map(([, cell, kind]) => element("td", { class: kind }, cell(item)));
  const rows = items.length > 0 ? [heading, ...items.map(cells)] : [];
  update(table, rows.map((row) => element("tr", {}, ...row)));
}

export const count = (number) => number.toLocaleString("en");
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const memory = (mib) => (mib < 1024 ? `${mib} MiB` : `${Number((mib / 1024).toFixed(1))} GiB`);
export const clock = (time, style = "medium") => new Date(time).toLocaleTimeString("en-GB", { timeStyle: style });

export function duration(seconds) {
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(3))} ms` : `${Number(seconds.toPrecision(3))} s`;
}

export function relative(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([one]) => Math.abs(seconds) >= one) ?? [1, "s"];
  const amount = `${Math.floor(Math.abs(seconds) / size)} ${unit}`;
  return seconds > 0 ? `in ${amount}` : `${amount} ago`;
}

// Whether a text has every word of the query, in any case.
export function matcher(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}
