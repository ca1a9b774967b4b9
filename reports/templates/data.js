// Reads what `page_data.py` embeds. A row is a case id, with its outcome in each run.

async function unpack(id) {
  const stream = new Response(fromBase64(document.getElementById(id).textContent)).body;
  return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
}

function fromBase64(encoded) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(encoded); // Faster, but recent.
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

$("#trouble").textContent = "Loading the cases…";
const [data, slots] = await Promise.all([unpack("data"), unpack("slots")]).catch((error) => {
  $("#trouble").textContent = "Cannot load the cases: the file is damaged, or the browser too old.";
  throw error;
});
const { runs } = data;

// A mark is how an outcome is drawn. It is the status, but for three sorts that it would hide.
// Those that a reader most needs to know of come first.
const MARKS = [
  ...["crash", "timeout", "error", "fail", "flaky", "refused", "unjudged"],
  ...["unsupported", "deviation", "fallback", "unplaced", "pass", "skipped"],
];
const RANKS = Object.fromEntries(MARKS.map((mark, rank) => [mark, rank]));
const MARKS_IN_A_BAR = [
  ...["pass", "unplaced", "fallback", "deviation", "unsupported", "skipped"],
  ...["unjudged", "error", "refused", "flaky", "fail", "timeout", "crash"],
];
const MARK_NAMES = {
  fallback: "pass by fallback",
  unplaced: "pass in an unknown place",
  refused: "undeclared refusal",
};
const markName = (mark) => MARK_NAMES[mark] ?? mark;

function markOf({ status, isFailure, fallbacks, unplaced }) {
  if (status === "pass" && fallbacks) return "fallback";
  if (status === "pass" && unplaced) return "unplaced";
  if (status === "unsupported" && isFailure) return "refused";
  return status;
}

for (const [at, outcome] of data.outcomes.entries()) {
  outcome.number = at;
  outcome.mark = markOf(outcome);
  outcome.rank = RANKS[outcome.mark];
  // What "any failure" means, and what the Failures view holds.
  outcome.isTrouble = Boolean(outcome.cause || outcome.findings);
}

const changes = new Map(data.changes.map(([direction, id, step]) => [id, { direction, step }]));
const rows = data.ids.map((id, at) => {
  const { suite, op, opinfo, maker } = data.subjects[data.subjectOf[at]];
  const { dtypes, source, target } = data.typings[data.typingOf[at]];
  const outcomes = runs.map((run) => data.outcomes[run.outcomeOf[at]]);
  const change = changes.size ? changes.get(id) : undefined;
  return { at, id, suite, op, opinfo, maker, dtypes, source, target, outcomes, change };
});

const DTYPE_ORDER = [...data.dtypes, "none"];

const inDtypeOrder = (names) => DTYPE_ORDER.filter((name) => names.has(name));
const runTitle = (run) => run.label + (run.emulated ? " (emulated)" : "");
/** A case with no dtype among its parameters has those of its failure. */
const dtypesOf = (row, run) => row.outcomes[run].dtypes ?? row.dtypes;
const causeOf = ({ cause }, run) => cause && runs[run].causes[cause - 1];
const culpritOf = ({ culprit }, run) => culprit && runs[run].culprits[culprit - 1];
const culpritName = (outcome, run) =>
  outcome.culprit && `${outcome.isGuess ? "probably " : ""}${culpritOf(outcome, run).op}`;

const hasScript = (run, repro) => Object.hasOwn(slots[run], repro);

async function scriptOf(run, repro) {
  const [pack, at] = slots[run][repro];
  return (await unpack(`pack-${pack}`))[at];
}

/** Counts of outcomes by mark. */
class Tally {
  counts = MARKS.map(() => 0);
  failsGate = false;

  add(outcome) {
    this.counts[outcome.rank] += 1;
    if (outcome.findings) this.failsGate = true;
  }

  count(mark) {
    return this.counts[RANKS[mark]];
  }

  get total() {
    return this.counts.reduce((sum, count) => sum + count);
  }

  get marks() {
    return MARKS_IN_A_BAR.filter((mark) => this.count(mark));
  }

  /** A few excused refusals must not make an op that mostly works look unsupported. */
  get worst() {
    const isMinor = 2 * this.count("unsupported") < this.total - this.count("skipped");
    return MARKS.find((mark) => this.count(mark) && !(mark === "unsupported" && isMinor));
  }

  describe(mark) {
    return `${number(this.count(mark))} ${markName(mark)}`;
  }

  toString() {
    return this.marks.map((mark) => this.describe(mark)).join(", ");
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
