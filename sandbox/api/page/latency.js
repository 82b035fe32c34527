// Charts of how long this server's operations took.

import { clock, count, counted, duration, element, fillTable, shape, span, update } from "./dom.js";
import { get } from "./server.js";

const CHARTED = {
  create: "Create",
  connect: "Connect or resume",
  resume: "Resume",
  pause: "Pause",
  fork: "Fork",
  snapshot: "Snapshot",
  kill: "Kill",
  fork_stall: "Guest's stall in a fork",
  snapshot_stall: "Guest's stall in a snapshot",
};
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [420, 150, 50, 412, 8, 128];

const COLUMNS = [
  ["Operation", ([name]) => name],
  ["Requests", ([, { whole }]) => count(whole.count), "number"],
  ["Median", ([, { whole }]) => duration(whole.p50), "number"],
  ["99th percentile", ([, { whole }]) => duration(whole.p99), "number"],
  ["Longest", ([, { whole }]) => duration(whole.max), "number"],
];

// On a logarithmic scale, since a first start can take a hundred times as long as the next.
function chart(title, { whole, steps }, { now, stepSeconds }) {
  const decade = (seconds) => Math.log10(Math.max(seconds, 1e-5));
  const lowest = Math.floor(decade(Math.min(...steps.map((step) => step.p50))));
  const highest = Math.floor(decade(Math.max(...steps.map((step) => step.p99)))) + 1;
  const x = (time) => LEFT + ((RIGHT - LEFT) * (time - whole.start)) / (now - whole.start);
  const y = (seconds) => BOTTOM - ((BOTTOM - TOP) * (decade(seconds) - lowest)) / (highest - lowest);
  const parts = [];

  const factors = highest - lowest > 2 ? [1] : [1, 2, 5];
  const powers = Array.from({ length: highest - lowest }, (_, index) => 10 ** (lowest + index));
  for (const seconds of [...powers.flatMap((power) => factors.map((factor) => factor * power)), 10 ** highest]) {
    const level = y(seconds);
    parts.push(
      shape("line", { x1: LEFT, x2: RIGHT, y1: level, y2: level }),
      shape("text", { x: LEFT - 6, y: level + 3, "text-anchor": "end" }, duration(seconds)),
    );
  }
  const every = (now - whole.start) / 5;
  for (let time = Math.ceil(whole.start / every) * every; x(time) < RIGHT - 10; time += every) {
    parts.push(shape("text", { x: x(time), y: HEIGHT - 7, "text-anchor": "middle" }, clock(time * 1000, "short")));
  }
  // A line is broken where there were no requests.
  for (const series of ["p99", "p50"]) {
    const joins = (index) => steps[index - 1]?.start === steps[index].start - stepSeconds;
    const line = steps.map((step, index) => `${joins(index) ? "L" : "M"}${x(step.start)},${y(step[series])}`);
    const dots = steps.map((step) => shape("circle", { cx: x(step.start), cy: y(step[series]), r: 1.8 }));
    parts.push(shape("g", { class: series }, shape("path", { d: line.join("") }), ...dots));
  }
  const width = x(whole.start + stepSeconds) - LEFT;
  for (const step of steps) {
    const note = shape("title", {}, `${clock(step.start * 1000)}: ${summary(step)}`);
    parts.push(shape("rect", { x: x(step.start) - width / 2, y: TOP, width, height: BOTTOM - TOP }, note));
  }

  const picture = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${summary(whole)}` };
  const caption = element("figcaption", {}, element("b", {}, title), span("faint", `median ${duration(whole.p50)}`));
  return element("figure", {}, caption, shape("svg", picture, ...parts));
}

function summary(step) {
  return `${counted(step.count, "request")}, median ${duration(step.p50)}, 99th percentile ${duration(step.p99)}`;
}

export class LatencyView {
  constructor(section, refresh) {
    this.section = section;
    this.period = section.querySelector("select");
    this.period.addEventListener("change", refresh);
  }

  async load() {
    const report = await get(`tercet/latency?seconds=${this.period.value}`);
    const charts = Object.entries(CHARTED)
      .filter(([name]) => name in report.operations)
      .map(([name, title]) => chart(title, report.operations[name], report));
    const nothing = element("div", { class: "empty" }, "No sandbox was started, saved or ended in this period.");
    update(this.section.querySelector(".charts"), charts.length > 0 ? charts : [nothing]);
    fillTable(this.section.querySelector("table"), COLUMNS, Object.entries(report.operations));
  }
}
