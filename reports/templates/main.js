// Draws the view that the URL fragment names, and follows the reader from one to the next.

const CASE_VIEWS = { compare, overview, failures, cases };
const PRINTED_AS_SHOWN = ["cases", "coverage", "accuracy"];
const THEME_KEY = "conformance-theme";

/** Whether the latest history entry is a search that is still being typed. */
let isTyping = false;

function content(state, selected) {
  if (state.view === "portability") return null;
  if (state.view === "coverage") return coverage(state);
  if (state.view === "accuracy") return accuracyView(state);
  if (state.view === "trend") return trendView(selected, state);
  if (selected.length) return CASE_VIEWS[state.view](selected, state);
  const isOfOneRun = runs.length > 1 && state.view !== "compare";
  return empty(`No case matches${isOfOneRun ? ` on ${runTitle(runs[state.run])}` : ""}.`);
}

function draw() {
  const state = readState();
  const selected = select(state);
  drawTabs(state, selected);
  drawFilters(state, selected);
  // A position can be restored only if all that lies above it has its true height.
  $("#view").classList.toggle("deferring", !restoring);
  fill($("#view"), content(state, selected));
  $("#portability").hidden = state.view !== "portability";
  if (state.view === "portability") drawPortability(state);
}

function followLink() {
  const focused = document.activeElement;
  draw();
  if (!(focused.isConnected && $("#controls").contains(focused))) {
    // The link was not among the controls, so its result may be out of sight.
    $("#explorer").scrollIntoView();
    $("nav [aria-current]").focus({ preventScroll: true });
  }
  savePositionSoon();
}

/** Only an entry that was visited before has a position. */
function onHashChange() {
  if (history.state) restorePosition(history.state, draw);
  else followLink();
}

/** A search is one step in the history, however many keys it takes. */
function applyField({ target: field }) {
  const state = { ...readState(), ...(field.name === "run" && NUMBERED_FILTERS) };
  state[field.name] = field.type === "checkbox" && !field.checked ? "" : field.value;
  if (isTyping && field.name === "q") {
    history.replaceState(null, "", linkTo(state));
  } else {
    savePosition();
    history.pushState(null, "", linkTo(state));
  }
  isTyping = field.name === "q";
  draw();
  savePositionSoon();
}

/** Paper has no tabs, so it gets the first view, the failures of each device, and the notes. */
function statesToPrint(state) {
  if (PRINTED_AS_SHOWN.includes(state.view)) return [state];
  const isOfOneRun = Object.keys(NUMBERED_FILTERS).some((name) => state[name]);
  const summarized = [...runs.keys()].filter((run) => runs[run].isSummarized);
  const printed = isOfOneRun ? [state.run] : summarized;
  const trends = printed.filter((run) => runs[run].trend);
  return [
    ...trends.map((run) => ({ ...state, view: "trend", run })),
    { ...state, view: summarized.length > 1 ? "compare" : "overview", run: printed[0] },
    ...printed.map((run) => ({ ...state, view: "failures", run })),
  ];
}

function drawForPrint() {
  savePosition();
  isPrinting = true;
  const state = readState();
  // A list of cases is printed as far as it is shown, and with the same ones open.
  restoring = PRINTED_AS_SHOWN.includes(state.view) ? history.state : null;
  fill($("#view"), statesToPrint(state).map((each) => content(each, select(each))));
  restoring = null;
  for (const cause of $$(".cause:not(.onset)")) cause.reveal();
  drawPortability(state);
  $("#portability").hidden = false;
}

function drawAfterPrint() {
  isPrinting = false;
  restorePosition(history.state, draw);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? preferred) === "dark" ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, dataset.theme));
}

function restoreTheme(storage) {
  const theme = storage.getItem(THEME_KEY);
  if (theme) document.documentElement.dataset.theme = theme;
}

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // A CI server may show the page in a sandbox, which has no storage.
  }
}

/** Column headings stop under the banner, whose height depends on how its text wraps. */
function trackBanner(banner) {
  const measure = () =>
    document.documentElement.style.setProperty("--banner", `${banner.offsetHeight}px`);
  measure();
  addEventListener("resize", measure);
}

withStorage(restoreTheme);
keepNumbersWhole($("#summary"));
fillOptions();
form.oninput = applyField;
form.onsubmit = (event) => event.preventDefault();
form.elements.q.onchange = () => (isTyping = false);
$("#theme").onclick = switchTheme;
trackPosition();
addEventListener("popstate", () => {
  clearTimeout(pendingSave); // It was meant for the entry that has just been left.
  isTyping = false;
});
addEventListener("hashchange", onHashChange);
addEventListener("click", ({ target }) => {
  // A link to the current view changes no fragment, but should still bring that view into sight.
  if (target.closest("a")?.href === location.href) followLink();
});
addEventListener("beforeprint", drawForPrint);
addEventListener("afterprint", drawAfterPrint);
$("#trouble").remove();
$("#controls").hidden = $("#theme").hidden = false;
if ($(".emulation")) trackBanner($(".emulation"));
if (history.state) {
  restorePosition(history.state, draw);
} else {
  draw();
  if (location.hash) $("#explorer").scrollIntoView();
}
