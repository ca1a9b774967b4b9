// The state of the page. It lives in the URL fragment, so that a link shows the same view.

const VIEWS = [...document.querySelectorAll("nav a")].map((tab) => tab.dataset.view);
const DEFAULTS = { view: VIEWS[0], run: String(data.isHistory ? 1 : 0) };

const OUTCOME_TESTS = {
  status: (wanted) => (outcome) =>
    outcome.status === wanted ||
    (wanted === "failing" && FAILING.has(outcome.status)) ||
    (wanted === "gate" && outcome.findings) ||
    (wanted === "known" && outcome.known),
  cause: (wanted) => (outcome) => outcome.cause === Number(wanted),
  aten: (wanted) => (outcome) => outcome.aten?.includes(wanted),
};
const ROW_TESTS = {
  suite: (wanted) => (row) => row.place.suite === wanted,
  op: (wanted) => (row) => row.place.op === wanted,
  opinfo: (wanted) => (row) => row.place.opinfo === wanted,
  dtype: (wanted) => (row) => row.place.dtypes.includes(wanted),
  source: (wanted) => (row) => row.place.source === wanted,
  target: (wanted) => (row) => row.place.target === wanted,
  case: (wanted) => (row) => row.id === wanted,
  change: (wanted) => (row) => row.change?.direction === wanted,
  differ: () => (row) =>
    row.change || row.outcomes.some((outcome) => outcome?.status !== row.outcomes[0]?.status),
  q: (query) => {
    const words = wordsOf(query);
    return (row) => words.every((word) => mentions(row, word));
  },
};
const FILTERS = [...Object.keys(OUTCOME_TESTS), ...Object.keys(ROW_TESTS)];

function wordsOf(query) {
  const literal = (word) => new RegExp(word.replace(/[^\w]/g, "\\$&"), "i");
  return query.split(/\s+/).filter(Boolean).map(literal);
}

function mentions({ id, place, outcomes }, word) {
  const inOutcome = (outcome) => outcome?.text && word.test(outcome.text);
  return word.test(id) || word.test(place.op ?? "") || outcomes.some(inOutcome);
}

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const state = Object.fromEntries(FILTERS.map((name) => [name, given.get(name) ?? ""]));
  state.view = VIEWS.includes(given.get("view")) ? given.get("view") : DEFAULTS.view;
  state.run = Number(Object.keys(runs).find((run) => run === given.get("run")) ?? DEFAULTS.run);
  return state;
}

function linkTo(state) {
  const given = Object.entries(state).filter(
    ([name, value]) => value !== "" && (name === "view" || String(value) !== DEFAULTS[name]),
  );
  return `#${new URLSearchParams(given)}`;
}

function select(state) {
  const active = (tests) =>
    Object.entries(tests).flatMap(([name, test]) => (state[name] ? [test(state[name])] : []));
  const [rowTests, outcomeTests] = [active(ROW_TESTS), active(OUTCOME_TESTS)];
  const suits = (outcome) => outcome && outcomeTests.every((test) => test(outcome));
  const isShown =
    state.view === "compare"
      ? (row) => row.outcomes.some(suits)
      : (row) => suits(row.outcomes[state.run]);
  return rows.filter((row) => isShown(row) && rowTests.every((test) => test(row)));
}
