// Signing in, the address (#VIEW/SANDBOX), the keys that work everywhere, and refreshing.

import { Detail, isSandboxId } from "./detail.js";
import { LatencyView } from "./latency.js";
import { MembersView, loadMembers } from "./members.js";
import { SandboxesView } from "./sandboxes.js";
import { Poller, Refusal, forgetKey, get, hasKey, keepKey } from "./server.js";
import { TreeView } from "./tree.js";

const byId = (id) => document.getElementById(id);
const troubles = new Map();
let place = {};

function poll(milliseconds, load) {
  return new Poller(milliseconds, load, (error) => {
    if (error?.status === 401) signOut();
    if (error) troubles.set(load, error instanceof Refusal ? error.message : `no answer (${error.message})`);
    else troubles.delete(load);
    byId("trouble").hidden = troubles.size === 0;
    byId("trouble").textContent = `What you see may be out of date: ${[...new Set(troubles.values())].join("; ")}`;
  });
}

const go = (view, id) => (location.hash = id ? `${view}/${id}` : view);
const views = new Map([
  ["sandboxes", new SandboxesView(byId("sandboxes-view"), (id) => go("sandboxes", id))],
  ["tree", new TreeView(byId("tree-view"), (id) => go("tree", id))],
  ["members", new MembersView(byId("members-view"))],
  ["latency", new LatencyView(byId("latency-view"), () => viewPoller.now())],
]);
const detail = new Detail(document.querySelector("aside"), () => detailPoller.now());
const namePoller = poll(30_000, loadMembers);
const detailPoller = poll(1000, () => detail.load());
const viewPoller = poll(3000, async () => {
  const loaded = place;
  await loaded.view.load();
  if (loaded === place && !loaded.revealed) loaded.view.rows?.choose(loaded.id);
  loaded.revealed = true;
});

function followAddress() {
  const [asked, wanted = ""] = location.hash.slice(1).split("/");
  const name = views.has(asked) ? asked : "sandboxes";
  const view = views.get(name);
  const isNew = view !== place.view;
  place = { name, view, id: view.rows && isSandboxId(wanted) ? wanted : "", revealed: !isNew };
  for (const other of views.values()) other.section.hidden = other !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  detail.show(place.id);
  view.rows?.choose(place.id);
  if (isNew || !place.id) view.rows?.box.focus();
  if (isNew) viewPoller.now();
  detailPoller.now();
}

function pressAnywhere(event) {
  if (byId("app").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape" && !event.target.value) place.view.rows?.box.focus();
  } else if (event.key === "Escape") {
    go(place.name);
  } else if (event.key === "/" && place.view.filter) {
    event.preventDefault();
    place.view.filter.focus();
  } else if (/^[1-4]$/.test(event.key)) {
    go([...views.keys()][event.key - 1], place.id);
  }
}

// Loading anew leaves nothing that the key had fetched.
function signOut() {
  forgetKey();
  location.reload();
}

async function signIn(event) {
  event.preventDefault();
  const key = byId("key").value.match(/e2b_[0-9a-f]+/)?.[0]; // a whole `export` line may be pasted
  try {
    if (!key) throw new Error("A key is e2b_ and hex digits.");
    keepKey(key);
    await get("tercet/latency?seconds=1");
    byId("key").value = "";
    start();
  } catch (error) {
    forgetKey();
    byId("refusal").textContent = error.status === 401 ? "That is not this server's key." : error.message;
    byId("key").select();
  }
}

async function start() {
  byId("sign-in").hidden = hasKey();
  if (!hasKey()) return byId("key").focus();
  await namePoller.now();
  byId("app").hidden = false;
  addEventListener("hashchange", followAddress);
  followAddress();
}

byId("clear-text").hidden = isSecureContext;
byId("sign-in").addEventListener("submit", signIn);
byId("sign-out").addEventListener("click", signOut);
byId("close").addEventListener("click", () => go(place.name));
document.addEventListener("keydown", pressAnywhere);
start();
