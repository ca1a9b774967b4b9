// Reads what `payload.py` embeds. A row is a case id, with its outcome in each run.

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

$("#trouble").textContent = "Loading the cases…";
const [data, slots] = await Promise.all([unpack("data"), unpack("slots")]).catch((error) => {
  $("#trouble").textContent = "Cannot load the cases: the file is damaged, or the browser too old.";
  throw error;
});
const { runs } = data;

const changes = new Map(data.changes.map(([direction, id, step]) => [id, { direction, step }]));
const rows = data.ids.map((id, at) => ({
  id,
  place: data.places[data.placeOf[at]],
  outcomes: runs.map((run) => data.outcomes[run.outcomeOf[at]]),
  change: changes.get(id),
}));
// What a search looks at, besides the id and the op.
for (const outcome of data.outcomes) {
  const { message, failure, known, variations } = outcome;
  outcome.text = [message, failure?.diagnosis, known?.reason, variations].filter(Boolean).join(" ");
}

const FAILING = new Set(data.failing);
const STATUS_ORDER = data.statusOrder;
const DTYPE_ORDER = [...data.dtypes, "none"];

const inDtypeOrder = (names) => DTYPE_ORDER.filter((name) => names.has(name));
const runTitle = (run) => run.label + (run.emulated ? " (emulated)" : "");

/** A repro script's text, or null if it was not embedded. */
async function scriptOf(run, repro) {
  if (!Object.hasOwn(slots[run], repro)) return null;
  const [pack, at] = slots[run][repro];
  return (await unpack(`pack-${pack}`))[at];
}

/** Counts of outcomes by status. */
class Tally {
  counts = STATUS_ORDER.map(() => 0);
  failsGate = false;

  add(outcome) {
    this.counts[STATUS_ORDER.indexOf(outcome.status)] += 1;
    this.failsGate ||= Boolean(outcome.findings);
  }

  count(status) {
    return this.counts[STATUS_ORDER.indexOf(status)];
  }

  get statuses() {
    return STATUS_ORDER.filter((status) => this.count(status));
  }

  get worst() {
    return data.statuses.find((status) => this.count(status));
  }

  toString() {
    return this.statuses.map((status) => `${number(this.count(status))} ${status}`).join(", ");
  }
}

/** Tallies by row and column. */
class Grid {
  rows = new Map();
  columns = new Set();

  add(row, column, outcome) {
    let cells = this.rows.get(row);
    if (!cells) this.rows.set(row, (cells = new Map()));
    let tally = cells.get(column);
    if (!tally) {
      cells.set(column, (tally = new Tally()));
      this.columns.add(column);
    }
    tally.add(outcome);
  }
}
