// A list of any length, of which only the rows in sight are elements. Items have an `id`.

import { element, update } from "./dom.js";

const HEIGHT = 30; // --row
const MARGIN = 8;

export class Rows {
  items = [];
  #cursorId = null;
  #chosenId = null;
  #empty = "";

  // `draw` makes an item's element. `open` gets an item, and the element that was clicked, if any.
  constructor(box, draw, open) {
    Object.assign(this, { box, draw, open });
    this.canvas = box.appendChild(element("div", { role: "presentation" }));
    box.addEventListener("scroll", () => this.#paint());
    new ResizeObserver(() => this.#paint()).observe(box);
    box.addEventListener("keydown", (event) => this.#press(event));
    box.addEventListener("focus", () => this.#paint());
    box.addEventListener("click", (event) => {
      const item = this.items[event.target.closest(".row")?.dataset.index];
      if (!item || !getSelection().isCollapsed) return;
      this.moveTo(item.id);
      open(item, event.target);
    });
  }

  get cursor() {
    return this.items[this.#cursorIndex()];
  }

  // When scrolled, the row at the top stays there, whatever has come or gone above it.
  show(items, empty) {
    const top = Math.floor(this.box.scrollTop / HEIGHT);
    const anchor = this.box.scrollTop > 0 ? this.items[top]?.id : undefined;
    const moved = items.findIndex((item) => item.id === anchor);
    const scroll = this.box.scrollTop + (moved - top) * HEIGHT;
    this.items = items;
    this.#empty = empty;
    this.canvas.style.height = `${items.length * HEIGHT}px`;
    if (moved >= 0 && moved !== top) this.box.scrollTop = scroll;
    this.#paint();
  }

  rewind() {
    this.box.scrollTop = 0;
    this.#cursorId = null;
  }

  choose(id) {
    this.#chosenId = id;
    this.moveTo(id);
  }

  moveTo(id) {
    const index = this.items.findIndex((item) => item.id === id);
    if (index >= 0) {
      this.#cursorId = id;
      const lowest = (index + 1) * HEIGHT - this.box.clientHeight;
      this.box.scrollTop = Math.min(Math.max(this.box.scrollTop, lowest), index * HEIGHT);
    }
    this.#paint();
  }

  #cursorIndex() {
    const index = this.items.findIndex((item) => item.id === this.#cursorId);
    return index >= 0 ? index : Math.ceil(this.box.scrollTop / HEIGHT);
  }

  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.cursor) return;
    const page = Math.floor(this.box.clientHeight / HEIGHT);
    const steps = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (event.key === "Enter") {
      this.open(this.cursor);
    } else if (event.key in steps) {
      const index = Math.max(0, Math.min(this.#cursorIndex() + steps[event.key], this.items.length - 1));
      this.moveTo(this.items[index].id);
    } else {
      return;
    }
    event.preventDefault();
  }

  #paint() {
    const first = Math.max(0, Math.floor(this.box.scrollTop / HEIGHT) - MARGIN);
    const inSight = this.items.slice(first, first + Math.ceil(this.box.clientHeight / HEIGHT) + 2 * MARGIN);
    const cursor = this.cursor;
    const rows = inSight.map((item, offset) => {
      const row = this.draw(item, first + offset);
      row.id = `${this.box.getAttribute("role")}-${item.id}`;
      row.dataset.index = first + offset;
      row.style.top = `${(first + offset) * HEIGHT}px`;
      row.classList.toggle("cursor", item === cursor);
      row.setAttribute("aria-selected", item.id === this.#chosenId);
      return row;
    });
    update(this.canvas, this.items.length > 0 ? rows : [element("div", { class: "empty" }, this.#empty)]);
    this.box.setAttribute("aria-activedescendant", rows.find((row) => row.matches(".cursor"))?.id ?? "");
  }
}

// From a filter's field, Enter or the down arrow goes on to the list.
export function connectFilter(field, rows, draw) {
  field.addEventListener("input", () => {
    rows.rewind();
    draw();
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    rows.box.focus();
  });
}
