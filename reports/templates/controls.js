// The tabs, the fields of the filters, and a chip for each filter that is on.

const form = $("#filters");
// These views are of a whole run, so only the search narrows them.
const SEARCH_HINTS = {
  coverage: "Search ops and reasons",
  accuracy: "Search ops and dtypes",
  portability: "Search ops, dtypes and notes",
};

function fillOptions() {
  const add = (field, value, text = value) => field.append(html("option", { value }, text));
  const { run, status, suite, op, dtype } = form.elements;
  runs.forEach((each, at) => add(run, at, runTitle(each)));
  for (const [value, { name }] of STATUS_GROUPS) add(status, value, name);
  const earlier = runs.flatMap((each) => each.trend?.episodes ?? []);
  const statuses = new Set([...data.outcomes, ...earlier].map((outcome) => outcome.status));
  for (const name of MARKS_IN_A_BAR.filter((mark) => statuses.has(mark))) add(status, name);

  const [suites, ops, dtypes] = [new Set(), new Set(), new Set()];
  for (const subject of data.subjects) {
    suites.add(subject.suite);
    ops.add(subject.op);
  }
  for (const each of [...data.typings, ...data.outcomes]) {
    each.dtypes?.forEach((name) => dtypes.add(name));
  }
  for (const name of [...suites].sort()) add(suite, name);
  for (const name of [...ops].sort()) add(op, name);
  for (const name of inDtypeOrder(dtypes)) add(dtype, name, heading(name));
}

/** A tab keeps the filters, but not the choice of one case, which would empty the other views. */
function stateOfTab(state, view) {
  const isOwnChoice =
    state.run !== DEFAULT_RUNS.get(state.view) ||
    Object.keys(NUMBERED_FILTERS).some((name) => state[name]);
  const hasContent = HAS_CONTENT[view]?.(runs[state.run]) ?? true;
  const run = isOwnChoice || hasContent ? state.run : DEFAULT_RUNS.get(view);
  return { ...state, view, run, case: view === state.view ? state.case : "" };
}

function drawTabs(state, selected) {
  for (const tab of $$("nav a")) {
    const { view } = tab.dataset;
    const next = stateOfTab(state, view);
    tab.href = linkTo(next);
    tab.ariaCurrent = view === state.view ? "page" : null;
    if (view !== "cases" && view !== "failures") continue;
    const found = next.run === state.run && next.case === state.case ? selected : select(next);
    const shown = view === "cases" ? found : found.filter((r) => r.outcomes[next.run]?.isTrouble);
    // The counts are of one run, which a comparison does not single out.
    fill(tab.lastChild, state.view !== "compare" && number(shown.length));
  }
}

function drawFilters(state, selected) {
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "checkbox") field.checked = Boolean(state[field.name]);
    else if (field.value !== String(state[field.name])) field.value = state[field.name];
  }
  const hint = SEARCH_HINTS[state.view];
  for (const field of form.querySelectorAll("select, #narrowing")) field.hidden = Boolean(hint);
  form.elements.q.placeholder = hint ?? "Search cases and messages";
  const isOfEveryRun =
    ["compare", "accuracy", "portability"].includes(state.view) ||
    (state.view === "trend" && data.isHistory);
  form.elements.run.hidden = runs.length === 1 || isOfEveryRun;
  $("#differ").hidden = runs.length === 1 || Boolean(hint);

  const active = activeFilters(state);
  const clear = html("a", { href: linkTo({ view: state.view, run: state.run }) }, "Clear filters");
  $("#matches").textContent = active.length ? counted(selected.length, "matching case") : "";
  fill($("#chips"), active.map((name) => chip(name, state)), active.length > 0 && clear);
}

function chip(name, state) {
  const wordings = {
    q: `search: ${state.q}`,
    differ: "rows that differ",
    status: STATUS_GROUPS.get(state.status)?.name,
    fallback: `${state.fallback} fell back`,
    maker: state.maker,
    without: `not the ${state.without} suite`,
    cause: runs[state.run].causes[state.cause - 1]?.title,
    note: runs[state.run].notes[state.note - 1],
  };
  const text = wordings[name] ?? `${name}: ${state[name]}`;
  const href = linkTo({ ...state, [name]: "" });
  return html("a.chip", { href, "aria-label": `Remove the filter ${text}` }, withCode(text));
}
