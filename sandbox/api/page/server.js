// The API. The key goes only into a header: a cookie would also reach the guests at sibling host names.

const STORED_KEY = "tercet-api-key";
const MOST_ITEMS = 50_000;

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(STORED_KEY, key);
export const forgetKey = () => sessionStorage.removeItem(STORED_KEY);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path) {
  const reply = await fetch(path, {
    headers: { "X-API-Key": sessionStorage.getItem(STORED_KEY) },
    credentials: "omit",
    cache: "no-store",
    redirect: "error",
    signal: AbortSignal.timeout(60_000),
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, body.message ?? `the server answered ${reply.status}`);
}

export const get = async (path) => (await request(path)).json();

// The newest items. `cut` says that there are more.
export async function getAll(path) {
  let items = [];
  let token = "";
  do {
    const reply = await request(`${path}?limit=10000&nextToken=${encodeURIComponent(token)}`);
    items = items.concat(await reply.json());
    token = reply.headers.get("X-Next-Token");
  } while (token && items.length < MOST_ITEMS);
  return Object.assign(items, { cut: Boolean(token) });
}

// Calls `load` again and again, never twice at once, and not while the tab is hidden. A slow answer lengthens the
// pause, so that an open page is a small part of a busy server's work.
export class Poller {
  #timer;
  #busy = false;
  #again = false;

  constructor(milliseconds, load, report) {
    Object.assign(this, { milliseconds, load, report });
    document.addEventListener("visibilitychange", () => this.now());
  }

  async now() {
    clearTimeout(this.#timer);
    this.#again = this.#busy;
    if (this.#busy || document.hidden || !hasKey()) return;
    this.#busy = true;
    const start = performance.now();
    await this.load().then(() => this.report(null), this.report);
    this.#busy = false;
    const pause = Math.max(this.milliseconds, Math.min(10 * (performance.now() - start), 30_000));
    this.#timer = setTimeout(() => this.now(), this.#again ? 0 : pause);
  }
}
