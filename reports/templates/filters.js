// The view and the filters. They live in the URL fragment, so that a link shows the same cases.

const VIEWS = $$("nav a").map((tab) => tab.dataset.view);

// Of several devices, these views open on the first that has anything to show in them.
const HAS_CONTENT = {
  failures: (run) => run.outcomeOf.some((at) => data.outcomes[at]?.isTrouble),
  coverage: (run) => run.coverage[1].length > 0,
};
const firstRunFor = (view) => Math.max(runs.findIndex(HAS_CONTENT[view] ?? Boolean), 0);
const DEFAULT_RUNS = new Map(VIEWS.map((view) => [view, data.isHistory ? 1 : firstRunFor(view)]));

// The values of `status` that are no status, each with its name in the menu.
const STATUS_GROUPS = new Map([
  ["failing", { name: "any failure", test: (outcome) => outcome.isTrouble }],
  ["gate", { name: "fails the gate", test: (outcome) => outcome.findings }],
  ["failure", { name: "the device failed", test: (outcome) => outcome.isFailure }],
  ["new", { name: "new failure", test: (outcome) => outcome.isNew }],
  ["known", { name: "known to the baseline", test: (outcome) => outcome.known }],
  ["fallback", { name: "with a fallback", test: (outcome) => outcome.fallbacks }],
  ["unchecked", { name: "not wholly checked", test: (outcome) => outcome.unchecked }],
  ["gaps", { name: "with unjudged checks", test: (outcome) => outcome.unjudged }],
  ["explained", { name: "with a culprit", test: (outcome) => outcome.culprit }],
  ["guess", { name: "with a guessed culprit", test: (outcome) => outcome.isGuess }],
  ["refused", { name: "refused with no excuse", test: (outcome) => outcome.mark === "refused" }],
  ["excused", { name: "refused with an excuse", test: ({ mark }) => mark === "unsupported" }],
]);

// Each filter makes a test of a row in one run. The row has an outcome in that run.
const TESTS = {
  status: (wanted) => {
    const test = STATUS_GROUPS.get(wanted)?.test ?? ((outcome) => outcome.status === wanted);
    return (row, run) => test(row.outcomes[run]);
  },
  suite: (wanted) => (row) => row.suite === wanted,
  without: (suite) => (row) => row.suite !== suite,
  op: (wanted) => (row) => row.op === wanted,
  opinfo: (wanted) => (row) => row.opinfo === wanted,
  dtype: (wanted) => (row, run) => dtypesOf(row, run).includes(wanted),
  source: (wanted) => (row) => row.source === wanted,
  target: (wanted) => (row) => row.target === wanted,
  case: (wanted) => (row) => row.id === wanted,
  test: (wanted) => (row) => row.id.split("[")[0] === wanted,
  maker: (wanted) => (row) => row.maker === wanted,
  finding: (wanted) => (row, run) => Object.hasOwn(row.outcomes[run].findings ?? {}, wanted),
  fallback: (wanted) => (row, run) => row.outcomes[run].fallbacks?.includes(wanted),
  // A call that fails may never be seen to reach the op that it fails in.
  aten: (wanted) => (row, run) =>
    row.outcomes[run].aten?.includes(wanted) || culpritOf(row.outcomes[run], run)?.op === wanted,
  culprit: (wanted) => (row, run) => (culpritOf(row.outcomes[run], run)?.op ?? "none") === wanted,
  cause: (wanted, state) => (row, run) =>
    run === state.run && row.outcomes[run].cause === Number(wanted),
  note: (wanted, state) => (row, run) =>
    run === state.run && row.outcomes[run].notes?.includes(Number(wanted)),
  change: (wanted) => (row) => row.change?.direction === wanted,
  differ: () => differs,
  q: searchTest,
};
const FILTERS = Object.keys(TESTS);
// Each run numbers its own causes and notes.
const NUMBERED_FILTERS = { cause: "", note: "" };

/** A run that did not judge a case, or did not have it, says nothing that could differ. */
function differs({ change, outcomes }) {
  const judged = outcomes.filter((each) => each && !["skipped", "unjudged"].includes(each.status));
  // Not knowing where a case ran is no difference.
  const marks = new Set(judged.map(({ mark }) => (mark === "unplaced" ? "pass" : mark)));
  return Boolean(change) || marks.size > 1;
}

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const state = Object.fromEntries(FILTERS.map((name) => [name, given.get(name) ?? ""]));
  state.view = VIEWS.includes(given.get("view")) ? given.get("view") : VIEWS[0];
  const run = Object.keys(runs).find((each) => each === given.get("run"));
  const isFixed = state.view === "trend" && data.isHistory;
  state.run = run === undefined || isFixed ? DEFAULT_RUNS.get(state.view) : Number(run);
  return state;
}

function linkTo(state) {
  const given = new URLSearchParams();
  for (const name in state) {
    const value = String(state[name]);
    const isDefault = name === "run" && state.run === DEFAULT_RUNS.get(state.view);
    if (value !== "" && !isDefault) given.set(name, value);
  }
  return `#${given}`;
}

const activeFilters = (state) => FILTERS.filter((name) => state[name]);

/** A comparison shows a row if some one run meets every filter. */
function select(state) {
  const tests = activeFilters(state).map((name) => TESTS[name](state[name], state));
  const matches = (row, run) => {
    if (!row.outcomes[run]) return false;
    for (const test of tests) if (!test(row, run)) return false;
    return true;
  };
  if (state.view !== "compare") return rows.filter((row) => matches(row, state.run));
  return rows.filter((row) => runs.some((_, run) => matches(row, run)));
}
