// One sandbox: its record, its commands' output and its console. Reading these never wakes it.

import { element, memory, relative, span, update } from "./dom.js";
import { ancestorsOf } from "./lineage.js";
import { memberName } from "./members.js";
import { pairsOf, sizeOf } from "./sandboxes.js";
import { get } from "./server.js";
import { Transcript, following, plain } from "./transcript.js";

export const isSandboxId = (text) => /^i[a-z0-9]{15,64}$/.test(text);

function facts(sandbox) {
  const [parent] = ancestorsOf(sandbox);
  const moment = (time) => span("", new Date(time).toLocaleString(), span("faint", ` (${relative(time)})`));
  return [
    ["State", span(`mark ${sandbox.state}`, sandbox.state)],
    ["Template", sandbox.alias],
    isSandboxId(parent) && ["Forked from", element("a", { class: "id", href: `#tree/${parent}` }, parent)],
    ["Member", memberName(sandbox.clientID)],
    ["Size", `${sizeOf(sandbox)}, ${memory(sandbox.diskSizeMB)} of disk`],
    ["Started", moment(sandbox.startedAt)],
    sandbox.state === "running" && [sandbox.lifecycle.onTimeout === "kill" ? "Ends" : "Pauses", moment(sandbox.endAt)],
    sandbox.crashes > 0 && ["Crashes", span("warning", sandbox.crashes)],
    ...pairsOf(sandbox).map((pair, index) => [index === 0 ? "Metadata" : "", span("id", pair)]),
  ].filter(Boolean);
}

export class Detail {
  #shown = null; // {id, transcript, last}

  constructor(aside, refresh) {
    this.aside = aside;
    [this.commands, this.console] = aside.querySelectorAll("pre");
    for (const chosen of [this.commands, this.console]) {
      document.getElementById(`show-${chosen.id}`).addEventListener("click", () => {
        for (const box of [this.commands, this.console]) {
          box.hidden = box !== chosen;
          document.getElementById(`show-${box.id}`).setAttribute("aria-pressed", box === chosen);
        }
        chosen.scrollTop = chosen.scrollHeight;
        refresh();
      });
    }
  }

  show(id) {
    if (id === this.#shown?.id) return;
    this.aside.hidden = !id;
    this.#shown = id ? { id, transcript: new Transcript(this.commands) } : null;
    this.aside.querySelector("h2").textContent = id;
    this.console.replaceChildren();
    this.#list([]);
  }

  #list(rows) {
    const parts = rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
    update(this.aside.querySelector("dl"), parts);
  }

  async load() {
    const shown = this.#shown;
    if (!shown) return;
    const wantsConsole = this.commands.hidden;
    const path = wantsConsole
      ? `v2/sandboxes/${shown.id}/logs?direction=backward`
      : `tercet/sandboxes/${shown.id}/output${shown.last ? `?after=${shown.last}` : ""}`;
    try {
      const [sandbox, printed] = await Promise.all([get(`sandboxes/${shown.id}`), get(path)]);
      if (shown !== this.#shown) return;
      this.#list(facts(sandbox));
      if (wantsConsole) {
        const text = plain(printed.logs.map((line) => line.message).reverse().join("\n"));
        following(this.console, () => update(this.console, text ? [new Text(text)] : []));
      } else {
        shown.transcript.add(printed);
        shown.last = printed.last;
      }
    } catch (error) {
      if (error.status !== 404) throw error;
      if (shown === this.#shown) this.#list([["State", span("mark ended", error.message)]]);
    }
  }
}
