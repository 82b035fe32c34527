// The table of sandboxes.

import { count, counted, element, matcher, memory, relative, span } from "./dom.js";
import { memberName } from "./members.js";
import { Rows, connectFilter } from "./rows.js";
import { getAll } from "./server.js";

export const pairsOf = (sandbox) => Object.entries(sandbox.metadata).map(([name, value]) => `${name}=${value}`);
export const sizeOf = (sandbox) => `${counted(sandbox.cpuCount, "CPU")}, ${memory(sandbox.memoryMB)}`;
const labelsOf = (sandbox) => pairsOf(sandbox).join("  ");

// Each has its text, and what it sorts by if that differs.
const COLUMNS = {
  Id: [(sandbox) => sandbox.id],
  State: [(sandbox) => sandbox.state],
  Template: [(sandbox) => sandbox.alias],
  Member: [(sandbox) => memberName(sandbox.clientID)],
  Size: [sizeOf, (sandbox) => sandbox.memoryMB],
  Started: [(sandbox) => relative(sandbox.startedAt), (sandbox) => sandbox.startedAt],
  Timeout: [(sandbox) => (sandbox.state === "running" ? relative(sandbox.endAt) : ""), (sandbox) => sandbox.endAt],
  Metadata: [labelsOf],
};

export async function getSandboxes() {
  const sandboxes = await getAll("v2/sandboxes");
  for (const sandbox of sandboxes) sandbox.id = sandbox.sandboxID;
  return sandboxes;
}

export class SandboxesView {
  #sandboxes = [];
  #sortedBy = "Started";
  #order = -1;

  constructor(section, open) {
    this.section = section;
    this.filter = section.querySelector("input");
    this.state = section.querySelector("select");
    this.rows = new Rows(section.querySelector(".rows"), (...place) => this.#row(...place), ({ id }) => open(id));
    connectFilter(this.filter, this.rows, () => this.#draw());
    this.state.addEventListener("change", () => this.#draw());
    for (const title of Object.keys(COLUMNS)) {
      const button = element("button", { class: title.toLowerCase(), "aria-label": `Sort by ${title}` }, title);
      section.querySelector(".heading").appendChild(button).addEventListener("click", () => this.#sort(title));
    }
  }

  async load() {
    this.#sandboxes = await getSandboxes();
    this.#draw();
  }

  #sort(title) {
    this.#order = title === this.#sortedBy ? -this.#order : 1;
    this.#sortedBy = title;
    this.rows.rewind();
    this.#draw();
  }

  #row(sandbox, index) {
    const cells = Object.entries(COLUMNS).map(([title, [text]]) =>
      span(title === "State" ? `state mark ${sandbox.state}` : title.toLowerCase(), text(sandbox).slice(0, 300)),
    );
    const place = { "aria-posinset": index + 1, "aria-setsize": this.rows.items.length };
    return element("div", { class: "row", role: "option", ...place }, ...cells);
  }

  #draw() {
    const all = this.#sandboxes;
    const matches = matcher(this.filter.value);
    const key = COLUMNS[this.#sortedBy].at(-1);
    const shown = all
      .filter((one) => !this.state.value || one.state === this.state.value)
      .filter((one) => matches(`${one.id} ${one.alias} ${one.clientID} ${memberName(one.clientID)} ${labelsOf(one)}`))
      .map((one) => [key(one), one])
      .sort(([a], [b]) => this.#order * ((a > b) - (a < b)))
      .map(([, one]) => one);
    this.rows.show(shown, all.length > 0 ? "No sandbox matches." : "There are no sandboxes.");

    for (const button of this.section.querySelectorAll(".heading button")) {
      button.dataset.order = button.textContent === this.#sortedBy ? this.#order : 0;
    }
    const running = all.filter((one) => one.state === "running").length;
    this.section.querySelector(".summary").textContent =
      (shown.length < all.length ? `${count(shown.length)} shown · ` : "") +
      `${count(running)} running · ${count(all.length - running)} paused` +
      (all.cut ? `, of the newest ${count(all.length)}` : "");
  }
}
