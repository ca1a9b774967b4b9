// Wires the controls to the URL fragment, and draws the view that it names.

const form = $("#filters");
const RENDERERS = { compare, overview, failures, cases };

function fillOptions() {
  const add = (field, value, text = value) => field.append(html("option", { value }, text));
  const present = new Set(data.outcomes.map((outcome) => outcome.status));
  const { run, status, suite, op, dtype } = form.elements;
  runs.forEach((each, at) => add(run, at, runTitle(each)));
  add(status, "gate", "fails the gate");
  add(status, "known", "known to the baseline");
  add(status, "failing", "any failure");
  for (const name of STATUS_ORDER.filter((name) => present.has(name))) add(status, name);
  for (const name of new Set(data.places.map((place) => place.suite).sort())) add(suite, name);
  for (const name of new Set(data.places.map((place) => place.op).sort())) add(op, name);
  for (const name of inDtypeOrder(new Set(data.places.flatMap((place) => place.dtypes)))) {
    add(dtype, name);
  }
}

function drawTabs(state, selected) {
  const failed = selected.filter((row) => row.outcomes[state.run]?.cause);
  const sizes = { cases: selected.length, failures: failed.length };
  for (const tab of document.querySelectorAll("nav a")) {
    const { view } = tab.dataset;
    tab.href = linkTo({ ...state, view });
    tab.ariaCurrent = view === state.view ? "page" : null;
    // The counts are of one run, which a comparison does not single out.
    if (view in sizes) fill(tab.lastChild, state.view !== "compare" && number(sizes[view]));
  }
}

function drawFilters(state, selected) {
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "checkbox") field.checked = Boolean(state[field.name]);
    else if (field.value !== String(state[field.name])) field.value = state[field.name];
  }
  // The coverage is of a whole run, so only a search for names narrows it.
  const isOfNames = state.view === "coverage";
  form.hidden = state.view === "portability";
  for (const field of form.querySelectorAll("select, #narrowing")) field.hidden = isOfNames;
  form.elements.q.placeholder = isOfNames ? "Search ops and reasons" : "Search cases and messages";
  form.elements.run.hidden = runs.length === 1 || state.view === "compare";
  $("#differ").hidden = runs.length === 1 || isOfNames;

  const active = FILTERS.filter((name) => state[name]);
  const chip = (name) => {
    const cause = runs[state.run].causes[state.cause - 1]?.title;
    const special = { q: `search: ${state.q}`, differ: "rows that differ", cause };
    const text = special[name] ?? `${name}: ${state[name]}`;
    const href = linkTo({ ...state, [name]: "" });
    return html("a.chip", { href, "aria-label": `Remove the filter ${text}` }, text);
  };
  const clear = html("a", { href: linkTo({ view: state.view, run: state.run }) }, "Clear filters");
  $("#matches").textContent = active.length ? counted(selected.length, "matching case") : "";
  fill($("#chips"), active.map(chip), active.length > 0 && clear);
}

function content(view, selected, state) {
  if (view === "coverage") return coverage(state);
  return selected.length ? RENDERERS[view](selected, state) : empty("No case matches.");
}

function draw() {
  const state = readState();
  const selected = select(state);
  drawTabs(state, selected);
  drawFilters(state, selected);
  $("#portability").hidden = state.view !== "portability";
  fill($("#view"), state.view !== "portability" && content(state.view, selected, state));
}

function navigate() {
  const focused = document.activeElement;
  draw();
  if (focused.isConnected && $("#controls").contains(focused)) return;
  // A link elsewhere was followed, so its result may be out of sight.
  $("#explorer").scrollIntoView();
  $("nav [aria-current]").focus({ preventScroll: true });
}

function applyField({ target: field }) {
  const state = readState();
  state[field.name] = field.type === "checkbox" && !field.checked ? "" : field.value;
  if (field.name === "run") state.cause = ""; // Each run numbers its own.
  history[field.name === "q" ? "replaceState" : "pushState"](null, "", linkTo(state));
  draw();
}

/** Paper has no tabs, so it gets the first view, an example of each cause, and the notes. */
function drawForPrint() {
  const state = readState();
  const isList = state.view === "cases" || state.view === "coverage";
  const views = new Set(isList ? [state.view] : [VIEWS[0], "failures"]);
  const parts = [...views].map((view) => content(view, select({ ...state, view }), state));
  fill($("#view"), parts);
  for (const cause of document.querySelectorAll(".cause")) cause.reveal();
  $("#portability").hidden = false;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? preferred) === "dark" ? "light" : "dark";
}

fillOptions();
form.oninput = applyField;
form.onsubmit = (event) => event.preventDefault();
$("#theme").onclick = switchTheme;
addEventListener("hashchange", navigate);
addEventListener("click", ({ target }) => {
  // A link to the current view changes no fragment, but should still bring that view into sight.
  if (target.closest("a")?.href === location.href) navigate();
});
addEventListener("beforeprint", drawForPrint);
addEventListener("afterprint", draw);
$("#trouble").remove();
$("#controls").hidden = $("#theme").hidden = false;
draw();
if (location.hash) $("#explorer").scrollIntoView();
