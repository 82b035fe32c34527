// Who came from whom. Each record names its nearest ancestors, so a line stays whole when some of them have ended.

// A record from before ancestors were kept still names what it was made from.
export const ancestorsOf = (sandbox) => (sandbox.ancestors.length > 0 ? sandbox.ancestors : [sandbox.templateID]);

// The roots. A node is {id, kind, name, record, parent, children}; the oldest child is first.
export function growForest(sandboxes, snapshots, templates) {
  const nodes = new Map();
  const node = (id) => nodes.get(id) ?? nodes.set(id, { id, kind: "ended", name: id, children: [] }).get(id);
  const place = (id, ancestors, fields) => {
    let child = Object.assign(node(id), fields);
    for (const parent of ancestors.map(node)) {
      if (!child.parent) parent.children.push(Object.assign(child, { parent }));
      child = parent;
    }
  };
  for (const record of sandboxes) {
    place(record.id, ancestorsOf(record), { kind: record.state, record, time: record.startedAt });
  }
  for (const record of snapshots) {
    const ancestors = record.ancestors.length > 0 ? record.ancestors : [record.sandboxID];
    place(record.id, ancestors, { kind: "snapshot", name: record.snapshotID, time: record.createdAt });
  }
  for (const { templateID, names, image } of templates) {
    if (nodes.has(templateID)) Object.assign(node(templateID), { kind: "template", name: names[0] ?? image });
  }
  const byAge = (a, b) => ((a.time ?? "") + a.id < (b.time ?? "") + b.id ? -1 : 1);
  for (const { children } of nodes.values()) children.sort(byAge);
  return [...nodes.values()].filter(({ parent }) => !parent).sort(byAge);
}

// Parents before children, each with its `depth`. There is no recursion, since a line of forks can be thousands long.
export function flatten(roots, childrenOf) {
  const order = [];
  for (const stack = roots.toReversed(); stack.length > 0; ) {
    const node = stack.pop();
    node.depth = node.parent ? node.parent.depth + 1 : 0;
    order.push(node);
    for (const child of childrenOf(node).toReversed()) stack.push(child);
  }
  return order;
}
