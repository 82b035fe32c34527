// The tree of forks and snapshots.

import { count, counted, element, matcher, relative, span } from "./dom.js";
import { flatten, growForest } from "./lineage.js";
import { Rows, connectFilter } from "./rows.js";
import { getSandboxes, pairsOf } from "./sandboxes.js";
import { get, getAll } from "./server.js";

const INDENT = 20;
const DEEPEST_INDENT = 16;

const labelsOfNode = (node) => (node.record ? pairsOf(node.record).join("  ") : "");

export class TreeView {
  #roots = [];
  #folded = new Set();

  constructor(section, open) {
    this.section = section;
    this.filter = section.querySelector("input");
    this.rows = new Rows(section.querySelector(".rows"), (node) => this.#row(node), (node, clicked) => {
      if (node.record && !clicked?.matches(".twisty")) open(node.id);
      else this.#fold(node, !this.#folded.has(node.id));
    });
    connectFilter(this.filter, this.rows, () => {
      this.#folded.clear();
      this.#draw();
    });
    this.rows.box.addEventListener("keydown", (event) => this.#press(event));
  }

  async load() {
    const [sandboxes, snapshots, templates] = await Promise.all([getSandboxes(), getAll("snapshots"), get("templates")]);
    this.#roots = growForest(sandboxes, snapshots, templates);
    this.section.querySelector(".summary").textContent =
      `${counted(sandboxes.length, "sandbox", "sandboxes")} · ${counted(snapshots.length, "snapshot")}` +
      (sandboxes.cut || snapshots.cut ? ", the newest only" : "");
    this.#draw();
  }

  #fold(node, folded) {
    if (folded && node.children.length > 0) this.#folded.add(node.id);
    else this.#folded.delete(node.id);
    this.#draw();
  }

  #press(event) {
    const node = this.rows.cursor;
    if (!node || event.altKey || event.metaKey) return;
    const isOpen = node.children.length > 0 && !this.#folded.has(node.id);
    if (event.key === "ArrowRight") this.#fold(node, false);
    else if (event.key === "ArrowLeft" && isOpen) this.#fold(node, true);
    else if (event.key === "ArrowLeft" && node.parent) this.rows.moveTo(node.parent.id);
  }

  #row(node) {
    const guides = span("guides");
    guides.style.width = `${Math.min(node.depth, DEEPEST_INDENT) * INDENT}px`;
    const facts = [node.kind];
    if (node.time) facts.push(relative(node.time));
    if (node.below > 0) facts.push(`${count(node.below)} below`);
    if (node.depth > DEEPEST_INDENT) facts.push(`level ${count(node.depth + 1)}`);
    const expanded = node.below > 0 ? !this.#folded.has(node.id) : undefined;
    return element(
      "div",
      { class: "row", role: "treeitem", "aria-level": node.depth + 1, "aria-expanded": expanded },
      guides,
      span("twisty"),
      span(`mark ${node.kind}`, node.name.slice(0, 300)),
      span("faint", facts.join(" · ")),
      span("metadata", labelsOfNode(node).slice(0, 300)),
    );
  }

  // A match is shown with all above and below it.
  #draw() {
    const matches = matcher(this.filter.value);
    const all = flatten(this.#roots, (node) => node.children);
    for (const node of all) {
      node.wanted = node.parent?.wanted || matches(`${node.id} ${node.name} ${labelsOfNode(node)}`);
      node.below = 0;
    }
    for (const node of all.toReversed()) {
      if (node.parent) node.parent.below += node.below + 1;
      if (node.parent && node.wanted) node.parent.wanted = true;
    }
    const wanted = (nodes) => nodes.filter((node) => node.wanted);
    const shown = flatten(wanted(this.#roots), (node) => (this.#folded.has(node.id) ? [] : wanted(node.children)));
    this.rows.show(shown, all.length > 0 ? "Nothing matches." : "No sandboxes or snapshots.");
  }
}
