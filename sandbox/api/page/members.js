// The servers of the fleet. A single server lists itself.

import { count, counted, element, fillTable, memory, span } from "./dom.js";
import { get } from "./server.js";

let members = [];
let names = new Map();

export const memberName = (id) => names.get(id) ?? id;

export async function loadMembers() {
  members = await get("tercet/members");
  names = new Map(members.map((member) => [member.memberID, member.name]));
}

function memoryInUse({ memoryMB, freeMemoryMB }) {
  const bar = span("");
  bar.style.width = `${Math.round(100 * (1 - freeMemoryMB / Math.max(memoryMB, 1)))}%`;
  return span("", span("meter", bar), `${memory(memoryMB - freeMemoryMB)} of ${memory(memoryMB)}`);
}

function address({ url, self }) {
  if (self || !/^https?:\/\/[^/?#]+\/?$/.test(url)) return url;
  return element("a", { href: `${url}#latency`, title: "Its page, with its latencies" }, url);
}

const COLUMNS = [
  ["Name", (member) => span("", member.name, span("faint", member.self ? " (this one)" : ""))],
  ["State", (member) => span(`mark ${member.state}`, member.state, member.trouble ? `, but ${member.trouble}` : "")],
  ["Running", (member) => count(member.running), "number"],
  ["Paused", (member) => count(member.paused), "number"],
  ["CPUs", (member) => member.cpuCount, "number"],
  ["Memory in use", (member) => (member.state === "gone" ? "" : memoryInUse(member))],
  ["Address", address],
  ["Id", (member) => span("id", member.memberID)],
];

export class MembersView {
  constructor(section) {
    this.section = section;
  }

  async load() {
    await loadMembers();
    const byName = members.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    fillTable(this.section.querySelector("table"), COLUMNS, byName);
    const up = members.filter((member) => member.state === "up").length;
    this.section.querySelector(".summary").textContent = `${counted(members.length, "member")} · ${count(up)} up`;
  }
}
