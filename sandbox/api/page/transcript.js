// What a sandbox's commands printed, as plain text of a bounded length.

import { clock, element, visible } from "./dom.js";

const MOST_LETTERS = 200_000;
const MOST_BLOCKS = 2_000;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -/]*[0-Z\\^-~])|\x07/g;

// Drops a terminal's escape sequences. Of a line that was drawn several times, as progress bars are, the last stays.
export function plain(text) {
  const lines = text.replace(ESCAPES, "").split("\n");
  return visible(lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
}

// Stays at the end, unless the reader has scrolled away from it.
export function following(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

export class Transcript {
  #blocks = [];
  #decoders = new Map(); // a character may be split between entries
  #pid = null;

  constructor(box) {
    this.box = box;
    box.replaceChildren();
  }

  add({ entries, skipped }) {
    following(this.box, () => {
      if (skipped) this.#block("note", "… output that is no longer kept …");
      for (const entry of entries) this.#take(entry);
      this.#trim();
      for (const block of this.#blocks.filter(({ changed }) => changed)) {
        block.node.textContent = block.kind === "command" ? visible(block.text) : plain(block.text);
        block.changed = false;
      }
    });
  }

  #block(kind, text) {
    const block = { kind, text, changed: true, node: this.box.appendChild(element("div", { class: kind })) };
    this.#blocks.push(block);
    return block;
  }

  #take({ timestamp, pid, kind, data }) {
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    if (kind !== "command" && pid !== this.#pid) this.#block("note", `pid ${pid}:`);
    this.#pid = pid;
    if (kind === "command") {
      this.#block(kind, new TextDecoder().decode(bytes)).node.dataset.note = `${clock(timestamp)} pid ${pid}`;
    } else if (kind === "end") {
      const status = new TextDecoder().decode(bytes);
      this.#block(kind, status).node.classList.toggle("failed", status !== "exit status 0");
    } else {
      const stream = `${pid} ${kind}`;
      if (this.#decoders.size > MOST_BLOCKS) this.#decoders.clear();
      if (!this.#decoders.has(stream)) this.#decoders.set(stream, new TextDecoder());
      const block = this.#blocks.at(-1)?.kind === kind ? this.#blocks.at(-1) : this.#block(kind, "");
      block.text += this.#decoders.get(stream).decode(bytes, { stream: true });
      block.changed = true;
    }
  }

  #trim() {
    let excess = this.#blocks.reduce((sum, { text }) => sum + text.length, -MOST_LETTERS);
    while (this.#blocks.length > MOST_BLOCKS || excess >= (this.#blocks[0]?.text.length ?? Infinity)) {
      const oldest = this.#blocks.shift();
      excess -= oldest.text.length;
      oldest.node.remove();
    }
    if (excess > 0) Object.assign(this.#blocks[0], { text: this.#blocks[0].text.slice(excess), changed: true });
  }
}
